"""The HTML page that shows a sample of each cluster."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnpipe.infer.cluster_result import Cluster
from dnnpipe.reporting.rendering import render_html
from dnnpipe.reporting.thumbnails import decode_preview, encode_thumbnail
from dnnpipe.utils.logging import escape_unprintable
from dnnpipe.utils.parallel import get_core_count, map_in_order

_MAX_THUMBNAIL_COUNT = 1000
_MAX_THUMBNAILS_PER_CLUSTER = 27


class _Thumbnail(NamedTuple):
    file_name: str
    jpeg: str


def render_cluster_page(
    title: str, clusters: list[Cluster], directory: Path, bit_depth: int | None
) -> bytes:
    """Each cluster is sampled evenly from its center to its edge, where the outliers are.

    Args:
        title: The page's heading.
        clusters: The clusters, each with its most typical member first.
        directory: Holds a subdirectory for each cluster, with its members' files.
        bit_depth: The model's bit depth, by which images of more than 8 bits are scaled.
    """
    max_count = min(max(_MAX_THUMBNAIL_COUNT // len(clusters), 1), _MAX_THUMBNAILS_PER_CLUSTER)

    def encode_thumbnails(cluster: Cluster) -> list[_Thumbnail]:
        member_count = len(cluster.members)
        indices = np.linspace(0, member_count - 1, min(max_count, member_count))
        thumbnails = []
        for index in indices.round().astype(int):
            file_name = cluster.members[index].file
            preview = decode_preview(directory / cluster.name / file_name, bit_depth)
            thumbnails.append(_Thumbnail(escape_unprintable(file_name), encode_thumbnail(preview)))
        return thumbnails

    thumbnails = map_in_order(encode_thumbnails, clusters, get_core_count())
    return render_html(
        "clusters.html",
        title=escape_unprintable(title),
        sections=list(zip(clusters, thumbnails, strict=True)),
        image_count=sum(len(cluster.members) for cluster in clusters),
    )
