"""Which parts of an image drove a label: a class activation map, for any kind of head."""

import threading

import cv2
import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from dnnpipe.errors import ModelFileError
from dnnpipe.infer.backends.opencv import translate_opencv_errors
from dnnpipe.models.model_file import ModelFile
from dnnpipe.models.outputs import FEATURE_MAP, LOGITS, FloatArray

_MAX_BATCH_VALUES = 2**22
# Of the largest channel mean. It is large enough for an INT8 head to resolve.
_RELATIVE_STEP = 0.25
_MIN_CHANNEL_MEAN = 1e-3
_MAX_RELATIVE_LOGIT_ERROR = 0.1


class UnexplainableModelError(ModelFileError):
    def __init__(self, model_name: str, reason: str):
        super().__init__(f"cannot make heat maps with {model_name}: {reason}")
        self.reason = reason


class Explainer:
    """Weights each channel of the last feature map by its effect on a logit, as Grad-CAM does.

    cv2.dnn has no gradients, so they are finite differences: the layers after that map run again
    with each channel increased in turn. As in LayerCAM, only evidence for the class is summed: with
    the evidence against it, the class that an empty background favors would be highlighted around
    the object, not on it.
    """

    def __init__(self, model: ModelFile):
        self._model = model
        self._lock = threading.Lock()
        head = _extract_head(model)
        [feature_map] = head.graph.inputs
        consumer_types = {node.op_type for node in feature_map.consumers()}
        # Then one cell that holds the mean stands for the whole map.
        self._starts_with_pooling = consumer_types <= {"GlobalAveragePool"}
        if self._starts_with_pooling:
            assert feature_map.shape is not None
            feature_map.shape = ir.Shape([*feature_map.shape[:2], 1, 1])
        data = np.frombuffer(ir.to_proto(head).SerializeToString(), np.uint8)
        with translate_opencv_errors("load the head of", model.name):
            self._net = cv2.dnn.readNetFromONNX(data)

    def compute_activation_maps(
        self, feature_map: FloatArray, logits: FloatArray, class_indices: list[int]
    ) -> FloatArray:
        """One height x width map for each class. `logits` verifies the extracted head."""
        if feature_map[0].size < 2:
            raise UnexplainableModelError(
                self._model.name, "its last feature map is a single cell. Train a larger `size`"
            )
        gradients = self._estimate_gradients(feature_map, logits)
        if self._model.metadata.head == "softmax":  # Raising every logit alike changes nothing.
            gradients -= gradients.mean(1, keepdims=True)
        return np.array(
            [(gradients[:, i, None, None] * feature_map).clip(0).sum(0) for i in class_indices]
        )

    def _estimate_gradients(self, feature_map: FloatArray, logits: FloatArray) -> FloatArray:
        """Channels x classes."""
        channel_count = len(feature_map)
        channel_means = feature_map.mean((1, 2), keepdims=True)
        head_input = channel_means if self._starts_with_pooling else feature_map
        step = _RELATIVE_STEP * max(float(abs(channel_means).max()), _MIN_CHANNEL_MEAN)
        row_count = channel_count + 1  # The last row is the unchanged input.
        max_batch_size = max(_MAX_BATCH_VALUES // head_input.size, 1)
        batch_size = self._model.metadata.batch or min(max_batch_size, row_count)

        outputs = []
        for start in range(0, row_count, batch_size):
            batch = np.repeat(head_input[None], batch_size, 0)
            channels = np.arange(start, min(start + batch_size, channel_count))
            batch[channels - start, channels] += step
            with self._lock, translate_opencv_errors("run the head of", self._model.name):
                self._net.setInput(batch)
                outputs.append(self._net.forward().reshape(batch_size, -1))
        all_logits = np.concatenate(outputs)

        baseline = all_logits[channel_count]
        tolerance = _MAX_RELATIVE_LOGIT_ERROR * abs(logits).max(initial=1)
        if not abs(baseline - logits).max() <= tolerance:
            raise UnexplainableModelError(
                self._model.name, "its feature map does not give its scores on this backend"
            )
        gradients: FloatArray = (all_logits[:channel_count] - baseline) / step
        return gradients


def _extract_head(model: ModelFile) -> ir.Model:
    """The graph from the feature map to the logits."""
    head = ir.from_proto(onnx.load_from_string(model.data))
    graph = head.graph
    outputs = {value.name: value for value in graph.outputs}
    if FEATURE_MAP not in outputs:
        raise UnexplainableModelError(
            model.name,
            f"{model.metadata.architecture} has no feature map, as MLPs and plain transformers "
            f"have none. Train a convolutional network",
        )
    graph.outputs.clear()
    graph.outputs.append(outputs[LOGITS])

    feature_map = outputs[FEATURE_MAP]
    head_input = ir.Value(name=FEATURE_MAP, type=feature_map.type, shape=feature_map.shape)
    feature_map.replace_all_uses_with(head_input)
    producer = feature_map.producer()
    if producer and producer.op_type == "Transpose":  # The network keeps its channels last.
        channels_last = producer.inputs[0]
        assert channels_last is not None
        permutation = np.argsort(producer.attributes["perm"].as_ints()).tolist()
        inverse = ir.node("Transpose", [head_input], {"perm": permutation})
        graph.insert_before(graph[0], inverse)
        channels_last.replace_all_uses_with(inverse.outputs[0])

    image = graph.inputs[0]
    graph.inputs[0] = head_input
    RemoveUnusedNodesPass()(head)
    if image.uses():
        raise UnexplainableModelError(
            model.name, "its scores do not come from its last feature map alone"
        )
    return head
