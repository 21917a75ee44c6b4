"""Which images a model was trained on, so that it is never scored on them unawares.

A model file is shipped to other people, so it holds only a digest of its run's splits. The digests
of the images stay on the machine that trained or exported it.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dnnpipe.data.sample import Sample, compute_content_digest
from dnnpipe.errors import DnnpipeError
from dnnpipe.runs.split_record import DIGEST_LENGTH, SplitRecord, is_run_directory
from dnnpipe.utils.cache import evict_least_recently_used, get_cache_directory
from dnnpipe.utils.files import write_files
from dnnpipe.utils.manifest import hash_bytes
from dnnpipe.utils.parallel import get_core_count, map_in_order

_MAX_CACHE_BYTES = 2**28


def record_training_images(run: Path) -> None:
    """Runs with equal split names share a record, which has the images of all of them."""
    with suppress(DnnpipeError, OSError, RuntimeError):  # The cache may not be writable.
        record = SplitRecord.read(run)
        if digests := {*record.learnt, *record.trained_validation_digests}:
            path = _get_record_path(record.digest())
            digests |= _read_digests(record.digest()) or set()
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            evict_least_recently_used(path.parent.glob("*.txt"), _MAX_CACHE_BYTES)
            write_files({path: "\n".join(digests).encode(errors="replace")})


def find_trained_samples(
    split_digest: str | None, data: Path, samples: Sequence[Sample]
) -> list[Sample] | None:
    """Those of `samples` whose exact content a model was trained on, or None if that is unknown.

    Args:
        split_digest: The `split` of the model's metadata.
        data: The dataset or run directory of `samples`.
        samples: The samples to look for.
    """
    if split_digest is None:  # It is a pretrained or an external model.
        return []
    digests = _read_digests(split_digest)
    if digests is None and is_run_directory(data):
        record = SplitRecord.read(data)
        if record.learnt and split_digest in (record.digest(), *record.earlier_splits):
            digests = {*record.learnt, *record.trained_validation_digests}
    if digests is None:
        return None
    sample_digests = map_in_order(compute_content_digest, samples, get_core_count())
    return [
        sample
        for sample, digest in zip(samples, sample_digests, strict=True)
        if digest.hex()[:DIGEST_LENGTH] in digests
    ]


def _get_record_path(split_digest: str) -> Path:
    """The digest comes from a model file, so it is not trusted as a file name."""
    name = hash_bytes(split_digest.encode(errors="replace"))[:DIGEST_LENGTH]
    return get_cache_directory("splits") / f"{name}.txt"


def _read_digests(split_digest: str) -> set[str] | None:
    try:
        return set(_get_record_path(split_digest).read_text("utf-8").split("\n"))
    except (OSError, RuntimeError, ValueError):
        return None
