"""The result of `cluster_pictures`."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dnnpipe.data.failure import Failure


class ClusterMember(NamedTuple):
    """One image of a cluster.

    Attributes:
        file: The file name of the copy, in the cluster's directory.
        source: The path or name of the original.
    """

    file: str
    source: str


class Cluster(NamedTuple):
    """A group of similar images.

    Attributes:
        name: The name of its directory, such as "group-1".
        members: Its images, the most typical first.
    """

    name: str
    members: list[ClusterMember]


@dataclass(frozen=True)
class ClusterResult:
    """What `cluster_pictures` wrote.

    Attributes:
        path: The output directory, which has a subdirectory for each cluster.
        page: The HTML page that shows a sample of each cluster.
        groups: The clusters, the largest first.
        failures: The inputs that could not be read.
    """

    path: Path
    page: Path
    groups: list[Cluster]
    failures: list[Failure]
