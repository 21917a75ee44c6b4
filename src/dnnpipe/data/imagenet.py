"""Matching ImageNet's WordNet ids and class indices to a pretrained model's own class names."""

from collections.abc import Sequence
from pathlib import Path

from dnnpipe.data.sample import Sample
from dnnpipe.utils.logging import logger

# Those of ILSVRC 2012, whose sorted order is that of every ImageNet-1k model's outputs.
_WORDNET_IDS_PATH = Path(__file__).with_name("imagenet_ids.txt")
_CLASS_COUNT = 1000
_FIRST_CLASS = "tench"


def rename_imagenet_classes(samples: list[Sample], labels: Sequence[str]) -> list[Sample]:
    """`samples` under the model's names, if theirs are ids or indices and it is an ImageNet model.

    Any other model is left to match by name: its indices mean nothing to a dataset.
    """
    class_labels = labels[-_CLASS_COUNT:]  # TensorFlow's models start with a background class.
    if len(labels) - _CLASS_COUNT not in (0, 1) or samples[0].labels is not None:
        return samples
    names = {sample.label for sample in samples}
    labels_by_id = dict(zip(_WORDNET_IDS_PATH.read_text().split(), class_labels, strict=True))
    is_imagenet = _FIRST_CLASS in class_labels[0].lower()
    is_numbered = list(labels) == [str(index) for index in range(len(labels))]
    if (is_imagenet or is_numbered) and names <= labels_by_id.keys():
        label_by_name = {name: labels_by_id[name] for name in names}
    elif is_imagenet and all(name.isdecimal() and int(name) < _CLASS_COUNT for name in names):
        label_by_name = {name: class_labels[int(name)] for name in names}
    else:
        return samples
    example = min(names)
    logger.info(f"the classes are ImageNet's: {example} is '{label_by_name[example]}'")
    return [sample._replace(label=label_by_name[sample.label]) for sample in samples]
