"""Finding the `unlabeled` images, and leaving out those that the dataset already has."""

from collections.abc import Collection
from pathlib import Path

from dnnpipe.data.discovery import find_images
from dnnpipe.data.duplicates import create_thumbnails, find_near_duplicates
from dnnpipe.data.sample import Sample
from dnnpipe.errors import InvalidArgumentError, PictureError
from dnnpipe.train.image_cache import ImageCache
from dnnpipe.utils.logging import logger


def find_unlabeled_samples(
    directory: Path, dataset_path: Path, class_names: Collection[str]
) -> list[Sample]:
    if not directory.is_dir():
        raise InvalidArgumentError(
            "unlabeled", f"there is no directory {directory} for `unlabeled`"
        )
    if dataset_path in directory.parents and directory.name in class_names:
        raise InvalidArgumentError(
            "unlabeled",
            f"`unlabeled` {directory} is also a class of the dataset; "
            f"move it out of {dataset_path}",
        )
    try:
        return [Sample(name=path, label="", source=Path(path)) for path in find_images(directory)]
    except PictureError as error:
        raise InvalidArgumentError(
            "unlabeled", f"`unlabeled` {directory} holds no images"
        ) from error


def select_new_images(
    cache: ImageCache, unlabeled: list[int], train: list[int], held_out: list[int]
) -> list[bool]:
    """For each unlabeled image, whether it is neither a held-out image nor a duplicate.

    The three lists hold indices in `cache`.
    """
    held_out_digests = {cache.pixel_digests[index] for index in held_out}
    held_out_digests |= {cache.content_digests[index] for index in held_out}
    near_copies = _find_near_copies_of_held_out(cache, unlabeled, train, held_out)
    seen_digests = {cache.pixel_digests[index] for index in train}
    is_new = []
    leak_count = 0
    for index in unlabeled:
        pixel_digest = cache.pixel_digests[index]
        is_leak = (
            index in near_copies
            or pixel_digest in held_out_digests
            or cache.content_digests[index] in held_out_digests
        )
        is_new.append(not is_leak and pixel_digest not in seen_digests)
        seen_digests.add(pixel_digest)
        leak_count += is_leak

    new_count = sum(is_new)
    excluded_counts = {
        "copies of validation or test images": leak_count,
        "copies of training images, or of each other": len(unlabeled) - new_count - leak_count,
    }
    excluded = " and ".join(f"{count} {cause}" for cause, count in excluded_counts.items() if count)
    if not new_count:
        raise InvalidArgumentError(
            "unlabeled", f"`unlabeled` has no new image: {excluded or 'none can be read'}"
        )
    suffix = f"; left out {excluded}" if excluded else ""
    logger.info(f"unlabeled: {new_count} image(s){suffix}")
    return is_new


def _find_near_copies_of_held_out(
    cache: ImageCache, unlabeled: list[int], train: list[int], held_out: list[int]
) -> set[int]:
    if not unlabeled:
        return set()
    queries = create_thumbnails(cache.iterate_images(unlabeled))
    references = create_thumbnails(cache.iterate_images([*held_out, *train]))
    query_indices, reference_indices = find_near_duplicates(queries, references)
    matches = query_indices[reference_indices < len(held_out)].tolist()
    return {unlabeled[query_index] for query_index in matches}
