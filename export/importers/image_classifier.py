"""Importing a network that dnnpipe trained, or a pretrained one from timm."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.importers.tracing import trace_module
from dnnpipe.export.passes.base import run_passes
from dnnpipe.export.passes.ood_head import AddOodHeadPass
from dnnpipe.export.passes.preprocessing import AddPreprocessingPass
from dnnpipe.export.passes.simplify import SIMPLIFY_PASSES
from dnnpipe.models.image_classifier import ImageClassifier, get_classifier_layers
from dnnpipe.models.metadata import OOD_THRESHOLD, BaseMetadata
from dnnpipe.models.ood import OodFeatures
from dnnpipe.models.ood_stages import compute_ood_features, hook_outputs
from dnnpipe.models.outputs import FEATURE_MAP, REQUIRED_OUTPUTS, NetworkOutputs

_REFERENCE_BATCH_SIZE = 8


class ExportWrapper(nn.Module):
    """Takes normalized images, and returns the detector's stages and then the network's outputs."""

    def __init__(self, network: ImageClassifier):
        super().__init__()
        self.body: Any = network.body
        self.compute_probabilities = network.probabilities
        self.logit_scale = 1 / network.config.temperature
        self.stage_names = network.ood_stage_names

    def forward(self, normalized_images: Tensor) -> tuple[Tensor, ...]:
        stages: list[Tensor] = []
        stage_hooks = hook_outputs(
            self.body, self.stage_names, lambda _, x: stages.append(x.clone())
        )
        classifier_inputs: list[Tensor] = []
        classifier = get_classifier_layers(self.body)[0]
        hook = classifier.register_forward_pre_hook(
            lambda _, inputs: classifier_inputs.append(inputs[0])
        )
        with hook, stage_hooks:
            feature_map = self.body.forward_features(normalized_images)
            logits = self.body.forward_head(feature_map)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        outputs = (
            *stages,
            self.compute_probabilities(logits),
            logits,
            classifier_inputs[0].flatten(1),
        )
        if not isinstance(feature_map, Tensor) or feature_map.ndim != 4:
            return outputs
        if getattr(self.body, "output_fmt", "") == "NHWC":
            feature_map = feature_map.permute(0, 3, 1, 2)
        return (*outputs, feature_map)


def import_image_classifier(network: ImageClassifier) -> ExportedGraph:
    config = network.eval().config
    wrapper = ExportWrapper(network).eval()
    stage_names = [f"stage_{index}" for index in range(len(wrapper.stage_names))]
    output_names = [*stage_names, *REQUIRED_OUTPUTS, FEATURE_MAP]
    model = trace_module(wrapper, config.architecture, config.input, output_names)
    run_passes(model, [*SIMPLIFY_PASSES, AddPreprocessingPass(config.mean, config.std, rgb=True)])
    if network.ood_detector:
        AddOodHeadPass(network.ood_detector, stage_names)(model)
        model.graph.outputs[:] = model.graph.outputs[len(stage_names) :]
    metadata = BaseMetadata(
        architecture=config.architecture,
        head=config.head,
        labels=config.labels,
        input=config.input,
        needs_fp32=config.activation == "step",
        split=config.split,
        thresholds=config.thresholds,
        ood_threshold=OOD_THRESHOLD if network.ood_detector else None,
    )
    compute_reference = partial(compute_reference_outputs, network)
    return ExportedGraph(config.architecture, metadata, model, compute_reference, "PyTorch")


@torch.no_grad()
def compute_reference_outputs(network: ImageClassifier, images: ImageArray) -> NetworkOutputs:
    """PyTorch's outputs. The logits come from the same `forward` that training calls."""
    batches = torch.from_numpy(to_blob(images)).split(_REFERENCE_BATCH_SIZE)
    detector = network.ood_detector
    outputs = [compute_ood_features(network, network.ood_stage_names, batch) for batch in batches]
    logits = torch.cat([logits for logits, _ in outputs]) / network.config.temperature
    features = OodFeatures.concatenate([features for _, features in outputs])
    ood_score = detector.compute_scores(features) if detector else None
    probabilities = network.probabilities(logits).numpy()
    return NetworkOutputs(probabilities, logits.numpy(), features.embedding, ood_score)


def load_pretrained_classifier(name: str, weights_path: Path | None) -> ImageClassifier:
    from dnnpipe.models import timm_backbone

    return ImageClassifier(
        timm_backbone.create_pretrained_model_config(name),
        timm_backbone.resolve_pretrained_weights(name, weights_path),
    )
