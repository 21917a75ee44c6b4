"""Finding and reading the stages of a PyTorch network, for its out-of-distribution detector."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.ood import OodFeatures, get_contrast_stage_index, select_stages


@torch.no_grad()
def find_stage_names(model: ImageClassifier) -> list[str]:
    """The names in `model.body` of the modules that end its stages. There may be none."""
    if getattr(model.body, "output_fmt", "") == "NHWC":
        return []
    candidates = list(_iterate_candidates(model.body))
    shapes = {}
    call_counts: Counter[str] = Counter()

    def record_shape(name: str, output: object) -> None:
        call_counts[name] += 1
        if isinstance(output, Tensor) and output.ndim == 4:
            shapes[name] = output.shape[1:]

    height, width, channels = model.config.input.shape
    with hook_outputs(model.body, candidates, record_shape):
        _, features = compute_ood_features(
            model, (), model.mean.new_zeros(1, channels, height, width)
        )
    unshared_shapes = {name: shape for name, shape in shapes.items() if call_counts[name] == 1}
    return select_stages(unshared_shapes, features.embedding.shape[1])


def _iterate_candidates(network: nn.Module) -> Iterator[str]:
    """The top-level blocks, with each `nn.Sequential` replaced by its elements."""
    for name, module in network.named_children():
        if isinstance(module, nn.Sequential):
            for element_name, element in module.named_children():
                # A bare convolution starts a stage, and an engine fuses it with the next layer.
                if not isinstance(element, (nn.Conv2d, nn.Identity)):
                    yield f"{name}.{element_name}"
        elif list(module.children()):
            yield name


@torch.no_grad()
def compute_ood_features(
    model: ImageClassifier, stage_names: Sequence[str], images: Tensor
) -> tuple[Tensor, OodFeatures]:
    """The logits and the detector's features. Without stages, the image is the only one."""
    blocks: list[Tensor] = []
    embeddings: list[Tensor] = []

    def pool_stage(name: str, feature_map: Tensor) -> None:
        means = feature_map.mean((2, 3), keepdim=True)
        is_contrast_stage = len(blocks) == get_contrast_stage_index(len(stage_names))
        blocks.append(means.flatten(1))
        if is_contrast_stage:
            blocks.insert(0, (feature_map - means).abs_().mean((2, 3)))

    if not stage_names:
        pool_stage("", images)
    classifier = get_classifier_layers(model.body)[0]
    with (
        hook_outputs(model.body, stage_names, pool_stage),
        classifier.register_forward_pre_hook(lambda _, inputs: embeddings.append(inputs[0])),
    ):
        logits = model(images)
    stages = [block.cpu().numpy() for block in blocks]
    return logits, OodFeatures(stages, embeddings[0].flatten(1).cpu().numpy())


@contextmanager
def hook_outputs(
    network: nn.Module, names: Sequence[str], callback: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Pass each named module's output to `callback`. A later layer may overwrite it in place."""

    def forward_hook(name: str, module: nn.Module, inputs: object, output: Tensor) -> None:
        callback(name, output)

    with ExitStack() as hooks:
        for name in names:
            module = network.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(forward_hook, name)))
        yield
