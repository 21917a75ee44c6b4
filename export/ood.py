"""Fitting an out-of-distribution score for a graph without one, and refitting its threshold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from dnnpipe.data.image.decode import ImageArray
from dnnpipe.data.image.resize import to_blob
from dnnpipe.data.sample import Splits
from dnnpipe.errors import MissingExtraError, explain_missing_extra
from dnnpipe.export.exported_graph import ExportedGraph
from dnnpipe.export.ir_utils import find_runtime_nodes, get_input, get_name, get_tensor
from dnnpipe.export.passes.ood_head import AddOodHeadPass, HeadBuilder, ScaleOodScorePass
from dnnpipe.export.reference_runtime import ReferenceSession, split_batches
from dnnpipe.export.samples import load_detector_images
from dnnpipe.infer.loader import create_session
from dnnpipe.infer.session import InferenceSession
from dnnpipe.models.metadata import OOD_THRESHOLD
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.ood import OodFeatures, get_contrast_stage_index, select_stages
from dnnpipe.models.ood_fitting import fit_ood_detector
from dnnpipe.models.outputs import FEATURES, OOD_SCORE, FloatArray, NetworkOutputs
from dnnpipe.utils.logging import logger

_MIN_SCENE_COUNT = 16
_POOLED_STAGES = "ood/pooled_stages"
# The operators that may lie between a residual connection and the next convolution.
_ACTIVATION_OPERATORS = ("Clip", "DequantizeLinear", "QuantizeLinear", "Relu")
# The threshold moves as the scores nearest to it do: this fraction of them, and at least this many.
_NEAREST_FRACTION = 0.05
_MIN_NEAREST_COUNT = 5


def add_ood_score(graph: ExportedGraph, splits: Splits) -> ExportedGraph:
    """`graph` with a score that is fitted to `splits`; or unchanged, with a warning of why not."""
    try:
        with explain_missing_extra():
            train_images, held_out_images = load_detector_images(splits, graph.metadata)
    except MissingExtraError as error:
        logger.warning(f"the model will not answer unknown: {error}")
        return graph
    scene_count = len(set(train_images.groups))
    if scene_count < _MIN_SCENE_COUNT or not len(held_out_images):
        logger.warning(
            f"the model will not answer unknown: `data` has {scene_count} different image(s) to "
            f"fit on and {len(held_out_images)} to hold out; expected at least "
            f"{_MIN_SCENE_COUNT} and 1"
        )
        return graph
    logger.info(
        f"fitting an out-of-distribution score on {len(train_images.pixels)} images, and its "
        f"threshold on {len(held_out_images)} others"
    )
    stage_widths = _find_stages(graph)
    stage_names = list(stage_widths)
    widths = list(stage_widths.values()) or [graph.metadata.input.channels]
    block_ends = np.cumsum([widths[get_contrast_stage_index(len(widths))], *widths])[:-1]
    session = create_session(_expose_pooled_stages(graph, stage_names).build_model_file())

    def extract_features(images: ImageArray) -> OodFeatures:
        stages, embedding = _compute_tensors(session, images, [_POOLED_STAGES, FEATURES])
        return OodFeatures(np.hsplit(stages, block_ends), embedding)

    weight_count = sum(get_tensor(value).size for value in graph.model.graph.initializers.values())
    detector = fit_ood_detector(
        stage_names,
        extract_features,
        train_images,
        held_out_images,
        weight_count,
    )
    model = AddOodHeadPass(detector, stage_names)(graph.model.clone()).model
    reference_session = ReferenceSession(model, [OOD_SCORE])

    def compute_reference(images: ImageArray) -> NetworkOutputs:
        batches = split_batches(model, images)
        scores = np.concatenate([reference_session.run(to_blob(batch))[0] for batch in batches])
        return graph.compute_reference(images)._replace(ood_score=scores)

    metadata = graph.metadata.model_copy(update={"ood_threshold": OOD_THRESHOLD})
    return replace(graph, metadata=metadata, model=model, compute_reference=compute_reference)


def create_threshold_refit(
    fp32_file: ModelFile, quantized_file: ModelFile, images: Sequence[ImageArray]
) -> ScaleOodScorePass:
    """The pass after which the quantized graph rejects as many images as the FP32 one does.

    Both run the same images. That shows how the scores moved far more exactly than so few images
    would show a 2% quantile.
    """
    batch = np.array(images)
    fp32_scores, quantized_scores = (
        np.sort(_compute_tensors(create_session(model_file), batch, [OOD_SCORE])[0].ravel())
        for model_file in (fp32_file, quantized_file)
    )
    count = max(round(_NEAREST_FRACTION * len(batch)), _MIN_NEAREST_COUNT)

    def measure_shift(fp32_score: float) -> float:
        nearest = np.argsort(abs(fp32_scores - fp32_score))[:count]
        return float(np.median((quantized_scores - fp32_scores)[nearest]))

    threshold = OOD_THRESHOLD + measure_shift(OOD_THRESHOLD)
    typical_score = min(measure_shift(0), threshold - OOD_THRESHOLD / 2)
    scale = OOD_THRESHOLD / (threshold - typical_score)
    return ScaleOodScorePass(scale, offset=-scale * typical_score)


def _find_stages(graph: ExportedGraph) -> dict[str, int]:
    """The number of channels of each stage, by the name of its value.

    The candidates are the inputs of convolutions, whose channels come first in any graph.
    """
    nodes = find_runtime_nodes(graph.model.graph)
    candidates = [get_input(node) for node in nodes if node.op_type == "Conv"]
    candidates = list(filter(_is_residual_sum, candidates)) or candidates[1:]
    names = list(dict.fromkeys(map(get_name, candidates)))
    blank_image = np.zeros((1, *graph.metadata.input.shape), np.uint8)
    embedding, *maps = ReferenceSession(graph.model, [FEATURES, *names]).run(to_blob(blank_image))
    shapes = {
        name: tensor.shape[1:]
        for name, tensor in zip(names, maps, strict=True)
        if tensor.ndim == 4 and len(tensor) == 1  # A graph may repeat its image to fill a batch.
    }
    return {name: shapes[name][0] for name in select_stages(shapes, embedding.size)}


def _is_residual_sum(value: ir.Value) -> bool:
    node = value.producer()
    while node and node.op_type in _ACTIVATION_OPERATORS:
        node = get_input(node).producer()
    return bool(node and node.op_type == "Add" and all(v and v.producer() for v in node.inputs))


def _expose_pooled_stages(graph: ExportedGraph, stage_names: Sequence[str]) -> ExportedGraph:
    model = graph.model.clone()
    builder = HeadBuilder(model.graph)
    builder.add_output(builder.pool_stages(stage_names), _POOLED_STAGES, width=None)
    return replace(graph, model=model)


def _compute_tensors(
    session: InferenceSession, images: ImageArray, names: Sequence[str]
) -> list[FloatArray]:
    batch_size = session.batch_policy.batch_size

    def run_batch(start: int) -> dict[str, FloatArray]:
        return session.run(images[start : start + batch_size], names).tensors

    outputs = list(session.map_jobs(run_batch, range(0, len(images), batch_size)))
    return [np.concatenate([tensors[name] for tensors in outputs]) for name in names]
