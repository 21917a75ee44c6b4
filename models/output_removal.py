"""Removing outputs from a loaded model file, with the layers that only they need."""

from collections.abc import Collection

from dnnpipe.models.model_file import GRAPH_FIELD, ModelFile
from dnnpipe.models.outputs import OOD_SCORE
from dnnpipe.models.protobuf import encode_header, iterate_fields, list_strings

# Field numbers of GraphProto, NodeProto and ValueInfoProto, in onnx.proto.
_GRAPH_NODE_FIELD = 1
_GRAPH_OUTPUT_FIELD = 12
_NODE_INPUT_FIELD = 1
_NODE_OUTPUT_FIELD = 2
_VALUE_NAME_FIELD = 1


def remove_outputs(model: ModelFile, names: Collection[str]) -> ModelFile:
    """A copy for an engine to load. The metadata in its bytes still describes the original."""
    parts: list[bytes | memoryview] = []
    for field in iterate_fields(memoryview(model.data)):
        if field.number == GRAPH_FIELD:
            graph_parts = _filter_graph(field.body, {name.encode() for name in names})
            parts += [encode_header(GRAPH_FIELD, sum(map(len, graph_parts))), *graph_parts]
        else:
            parts.append(field.encoded)

    metadata = model.metadata
    if OOD_SCORE in names:
        self_check = metadata.self_check.model_copy(update={"ood_scores": None})
        metadata = metadata.model_copy(update={"ood_threshold": None, "self_check": self_check})
    return ModelFile(model.name, metadata, b"".join(parts))


def _filter_graph(graph: memoryview, removed_names: set[bytes]) -> list[memoryview]:
    """The encoded fields that remain. ONNX lists the nodes in topological order."""
    fields = list(iterate_fields(graph))
    needed_values: set[bytes] = set()
    removed_values = set(removed_names)
    removed_indices = set()
    for index, field in enumerate(fields):
        if field.number == _GRAPH_OUTPUT_FIELD:
            [name] = list_strings(field.body, _VALUE_NAME_FIELD)
            if name in removed_names:
                removed_indices.add(index)
            else:
                needed_values.add(name)

    for index, field in reversed(list(enumerate(fields))):
        if field.number != _GRAPH_NODE_FIELD:
            continue
        inputs = list_strings(field.body, _NODE_INPUT_FIELD)
        outputs = list_strings(field.body, _NODE_OUTPUT_FIELD)
        # A node that nothing seems to need stays: a subgraph may read it.
        if needed_values.isdisjoint(outputs) and not removed_values.isdisjoint(outputs):
            removed_indices.add(index)
            removed_values.update(inputs)
        else:
            needed_values.update(inputs)
    return [field.encoded for index, field in enumerate(fields) if index not in removed_indices]
