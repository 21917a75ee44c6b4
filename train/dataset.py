"""The training dataset: decoded once, with the resize that inference uses, and split."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path

import torch
from torch import Tensor

from dnnpipe.data.discovery import get_natural_sort_key
from dnnpipe.data.duplicates import create_thumbnails, group_near_duplicates
from dnnpipe.data.failure import Failure
from dnnpipe.data.image.depth import BitDepth
from dnnpipe.data.image.resize import ResizeConfig
from dnnpipe.data.readers.roles import ColumnNames
from dnnpipe.data.sample import Sample, Split, Splits
from dnnpipe.data.splits import create_validation_split
from dnnpipe.errors import DatasetError, PictureError
from dnnpipe.models.ood import OodDetector
from dnnpipe.runs.split_record import (
    DIGEST_LENGTH,
    SplitNames,
    SplitRecord,
    get_dataset_path,
    is_run_directory,
    open_splits,
)
from dnnpipe.train.image_cache import ImageCache, load_cached_images
from dnnpipe.train.memory import get_pixel_memory_limit, map_batches
from dnnpipe.train.statistics import DatasetStatistics, measure_dataset, resolve_bit_depth
from dnnpipe.train.targets import TargetEncoding, create_target_encoding
from dnnpipe.train.unlabeled import select_new_images
from dnnpipe.utils.logging import logger
from dnnpipe.utils.manifest import hash_bytes

# A few labeled images are repeated in each epoch, or the unlabeled ones would outweigh them.
_MAX_UNLABELED_PER_LABELED = 4
_MAX_LABELED_REPEATS = 8

_SplitIndices = dict[Split, list[int]]


class DatasetSource:
    """A dataset that is listed but not decoded, so that a wrong layout fails before any download.

    Attributes:
        data: The dataset, or a run directory that stands for its own splits.
        dataset_path: The absolute path of the dataset itself.
    """

    def __init__(self, data: Path, columns: ColumnNames | None = None):
        self.data = data
        self.dataset_path = get_dataset_path(data)
        self.columns = SplitRecord.read(data).columns if is_run_directory(data) else columns or {}
        self.splits = open_splits(data, columns=self.columns)
        self.class_names = _list_class_names(self.splits)
        self.encoding = create_target_encoding(self.class_names, _get_train_pool(self.splits)[0])

    @property
    def train_image_count(self) -> int:
        """Including those that will be held out, if the dataset lacks a split."""
        return len(_get_train_pool(self.splits))

    @cached_property
    def statistics(self) -> DatasetStatistics:
        return measure_dataset(_get_train_pool(self.splits))

    @cached_property
    def bit_depth(self) -> BitDepth | None:
        if not self.statistics.has_16_bit_images:
            return None
        return resolve_bit_depth([sample for samples in self.splits.values() for sample in samples])


@dataclass(frozen=True)
class TrainingDataset:
    """The decoded images. Every tensor is on the training device.

    Attributes:
        samples: The labeled samples, then the unlabeled ones. An *index* refers to this list.
        pixels: uint8, N x H x W x C. A large dataset stays on disk.
        pixel_indices: For each sample, the position of its image in `pixels`.
        targets: For each sample, its target. Those of unlabeled samples mean nothing.
        content_digests: For each sample, a digest of its file.
        pixel_digests: For each sample, a digest that its exact copies share.
        duplicate_groups: For each labeled sample, a number that its near-duplicates share.
        skipped: The images that could not be read.
        digest: A digest of every image's name, label and pixels.
        frozen_features: The features from the last frozen network, for a sweep's next trial.
        frozen_detectors: Likewise, that network's out-of-distribution detector.
        guide_features: The features from each guide network, for a sweep's next trial.
    """

    samples: list[Sample]
    pixels: Tensor | ImageCache
    pixel_indices: Tensor
    encoding: TargetEncoding
    targets: Tensor
    split_indices: dict[Split, Tensor]
    unlabeled_indices: Tensor
    content_digests: list[str]
    pixel_digests: list[bytes]
    duplicate_groups: list[int]
    skipped: list[Failure]
    digest: str
    frozen_features: dict[object, Tensor] = field(default_factory=dict)
    frozen_detectors: dict[object, OodDetector] = field(default_factory=dict)
    guide_features: dict[str, Tensor] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return self.targets.device

    @property
    def fit_indices(self) -> Tensor:
        """Every sample that the network is fitted to: the train split, then the unlabeled ones."""
        return torch.cat([self.split_indices["train"], self.unlabeled_indices])

    @cached_property
    def epoch_indices(self) -> Tensor:
        """The samples of one epoch: `fit_indices`, with the train split repeated if it is small."""
        train_indices = self.split_indices["train"]
        repeat_count = count_labeled_repeats(len(train_indices), len(self.unlabeled_indices))
        return torch.cat([train_indices.repeat(repeat_count), self.unlabeled_indices])

    def get_images(self, indices: Tensor) -> Tensor:
        """Float N x C x H x W images, channels-last in memory."""
        return self.get_pixels(indices).permute(0, 3, 1, 2).float()

    def get_pixels(self, indices: Tensor) -> Tensor:
        """uint8 N x H x W x C images."""
        pixel_indices = self.pixel_indices.index_select(0, indices)
        if isinstance(self.pixels, ImageCache):
            return torch.from_numpy(self.pixels[pixel_indices.tolist()]).to(indices.device)
        return self.pixels.index_select(0, pixel_indices)

    def get_samples(self, indices: Tensor) -> list[Sample]:
        return [self.samples[index] for index in indices.tolist()]

    def get_split_names(self) -> SplitNames:
        return {
            split: [sample.name for sample in self.get_samples(indices)]
            for split, indices in self.split_indices.items()
        }


def count_labeled_repeats(labeled_count: int, unlabeled_count: int) -> int:
    repeat_count = math.ceil(unlabeled_count / labeled_count / _MAX_UNLABELED_PER_LABELED)
    return min(max(repeat_count, 1), _MAX_LABELED_REPEATS)


def create_dataset(
    source: DatasetSource,
    resize_config: ResizeConfig,
    *,
    device: torch.device,
    scratch_directory: Path,
    validation_fraction: float,
    split_names: SplitNames | None = None,
    learned_ids: Container[str] = (),
    unlabeled_samples: Sequence[Sample] = (),
) -> TrainingDataset:
    """Decode the images of `source`, and split them.

    Args:
        source: The listed dataset.
        resize_config: The network's input.
        device: The training device.
        scratch_directory: Where to keep the pixels if there is no cache directory.
        validation_fraction: The fraction to hold out, if the dataset has no validation split.
        split_names: The splits to use, if they still name exactly the readable images.
        learned_ids: The content digests or names of images that must not be held out.
        unlabeled_samples: Images to add, except for copies of those in the dataset.
    """
    entries: list[tuple[Split | None, Sample]] = [
        (split, sample) for split, samples in source.splits.items() for sample in samples
    ]
    entries += [(None, sample) for sample in unlabeled_samples]
    cache, results = load_cached_images(
        [sample for _, sample in entries], resize_config, source.dataset_path, scratch_directory
    )
    labeled = _ImageList(cache)
    unlabeled = _ImageList(cache)
    splits: _SplitIndices = {}
    skipped = []
    for (split, sample), result in zip(entries, results, strict=True):
        if isinstance(result, PictureError):
            skipped.append(Failure(sample.display_name, str(result)))
            logger.warning(f"skipped {sample.display_name}: {result}")
        elif split is None:
            unlabeled.append(sample, result)
        else:
            splits.setdefault(split, []).append(len(labeled.samples))
            labeled.append(sample, result)
    _validate_classes_are_readable(source.class_names, labeled.samples, splits)

    thumbnails = create_thumbnails(cache.iterate_images(labeled.cache_indices))
    duplicate_groups = group_near_duplicates(thumbnails).tolist()
    if restored_splits := _restore_splits(split_names or {}, labeled.samples):
        splits = restored_splits
    else:
        learned_names = labeled.find_names(learned_ids)
        if "validation" not in splits:
            splits = _hold_out_images(
                splits, labeled, duplicate_groups, validation_fraction, learned_names
            )
        _warn_of_learned_held_out_images(splits, labeled, learned_names)

    images = labeled
    if unlabeled_samples:
        images = _append_new_images(labeled, unlabeled, splits)
    pixel_digests = images.get_pixel_digests()
    return TrainingDataset(
        samples=images.samples,
        pixels=_load_pixels(cache, device),
        pixel_indices=torch.tensor(images.cache_indices, device=device),
        encoding=source.encoding,
        targets=source.encoding.encode(images.samples).to(device),
        split_indices={
            split: torch.tensor(indices, device=device) for split, indices in splits.items()
        },
        unlabeled_indices=torch.arange(len(labeled.samples), len(images.samples), device=device),
        content_digests=images.get_content_digests(),
        pixel_digests=pixel_digests,
        duplicate_groups=duplicate_groups,
        skipped=skipped,
        digest=_hash_dataset(labeled.samples, pixel_digests),
    )


@dataclass(frozen=True)
class _ImageList:
    """Readable samples, with the index of each one's image in `cache`."""

    cache: ImageCache
    samples: list[Sample] = field(default_factory=list)
    cache_indices: list[int] = field(default_factory=list)

    def append(self, sample: Sample, cache_index: int) -> None:
        self.samples.append(sample)
        self.cache_indices.append(cache_index)

    def get_pixel_digests(self) -> list[bytes]:
        return [self.cache.pixel_digests[index] for index in self.cache_indices]

    def get_content_digests(self) -> list[str]:
        digests = self.cache.content_digests
        return [digests[index].hex()[:DIGEST_LENGTH] for index in self.cache_indices]

    def find_names(self, ids: Container[str]) -> set[str]:
        """The names of the samples whose content digest or name is in `ids`."""
        pairs = zip(self.samples, self.get_content_digests(), strict=True)
        return {sample.name for sample, digest in pairs if digest in ids or sample.name in ids}


def _get_train_pool(splits: Splits) -> list[Sample]:
    return splits.get("train") or splits.get("all", [])


def _list_class_names(splits: Splits) -> tuple[str, ...]:
    """The classes to learn, in the order of the network's outputs."""
    class_names = {name for sample in _get_train_pool(splits) for name in sample.classes}
    if not class_names:
        raise DatasetError("the dataset has no training images; expected a train split")
    if len(class_names) == 1:
        raise DatasetError(
            f"found only the class '{class_names.pop()}'; expected at least two. "
            f"Give the directory that holds a directory for each class"
        )
    for split, samples in splits.items():
        if unknown_names := {name for sample in samples for name in sample.classes} - class_names:
            raise DatasetError(
                f"the {split} split has the class '{min(unknown_names)}', but the train split has "
                f"no image of it. Use the same class names in every split"
            )
    return tuple(sorted(class_names, key=get_natural_sort_key))


def _validate_classes_are_readable(
    class_names: tuple[str, ...], samples: list[Sample], splits: _SplitIndices
) -> None:
    train_indices = splits.get("train") or splits.get("all", [])
    readable_names = {name for index in train_indices for name in samples[index].classes}
    for name in class_names:
        if name not in readable_names:
            raise DatasetError(
                f"no training image of the class '{name}' can be read; convert or remove them"
            )


def _restore_splits(split_names: SplitNames, samples: list[Sample]) -> _SplitIndices | None:
    """None unless `split_names` names exactly `samples`."""
    indices_by_name = {sample.name: index for index, sample in enumerate(samples)}
    if indices_by_name.keys() != {name for names in split_names.values() for name in names}:
        return None
    return {
        split: [indices_by_name[name] for name in names] for split, names in split_names.items()
    }


def _hold_out_images(
    splits: _SplitIndices,
    images: _ImageList,
    duplicate_groups: list[int],
    validation_fraction: float,
    learned_names: set[str],
) -> _SplitIndices:
    """Add a validation split and, if the dataset has no splits at all, a test split."""
    pool = splits.get("train") or splits["all"]
    pixel_digests = images.get_pixel_digests()
    with_test = "all" in splits
    positions_by_split = create_validation_split(
        [images.samples[index] for index in pool],
        [pixel_digests[index] for index in pool],
        with_test,
        validation_fraction,
        learned_names,
        [duplicate_groups[index] for index in pool],
    )
    if "validation" not in positions_by_split:
        suffix = ", and one that the earlier run was not trained on" if learned_names else ""
        raise DatasetError(
            f"too few images to hold any out for validation; "
            f"expected at least two different images, or groups, of a class{suffix}"
        )
    new_splits = {
        split: [pool[position] for position in positions]
        for split, positions in positions_by_split.items()
    }
    if "test" in splits:
        new_splits["test"] = splits["test"]
    return new_splits


def _warn_of_learned_held_out_images(
    splits: _SplitIndices, images: _ImageList, learned_names: set[str]
) -> None:
    pixel_digests = images.get_pixel_digests()
    pairs = zip(images.samples, pixel_digests, strict=True)
    learned_digests = {digest for sample, digest in pairs if sample.name in learned_names}
    for split, indices in splits.items():
        leaked_indices = [index for index in indices if pixel_digests[index] in learned_digests]
        if split != "train" and leaked_indices:
            logger.warning(
                f"the earlier run was trained on {len(leaked_indices)} {split} image(s), which "
                f"inflates the accuracy; the first is {images.samples[leaked_indices[0]].name}"
            )


def _append_new_images(
    labeled: _ImageList, unlabeled: _ImageList, splits: _SplitIndices
) -> _ImageList:
    train = [labeled.cache_indices[index] for index in splits["train"]]
    held_out = [
        labeled.cache_indices[index]
        for split, indices in splits.items()
        if split != "train"
        for index in indices
    ]
    is_new = select_new_images(labeled.cache, unlabeled.cache_indices, train, held_out)
    return _ImageList(
        labeled.cache,
        [*labeled.samples, *compress(unlabeled.samples, is_new)],
        [*labeled.cache_indices, *compress(unlabeled.cache_indices, is_new)],
    )


def _load_pixels(cache: ImageCache, device: torch.device) -> Tensor | ImageCache:
    """Copy the images to `device` if they fit, in batches so that the host never holds them all."""
    if math.prod(cache.shape) > get_pixel_memory_limit(device):
        return cache
    image_count = cache.shape[0]
    batches = map(torch.from_numpy, cache.iterate_batches(range(image_count)))
    return map_batches(lambda batch: batch.to(device), batches, image_count)


def _hash_dataset(labeled_samples: list[Sample], pixel_digests: list[bytes]) -> str:
    labels = ascii([(sample.name, sample.labels or sample.label) for sample in labeled_samples])
    return hash_bytes(labels.encode() + b"".join(pixel_digests))[:DIGEST_LENGTH]
