"""The pass that removes an external file's annotations, which may hold its author's paths."""

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

_ATTRIBUTION_KEYS = ("author", "license", "model_author", "model_license")


class RemoveProvenancePass(ir.passes.InPlacePass):
    """Clear every doc string, graph name and metadata property, except the author and license."""

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        model.doc_string = None
        for key in model.metadata_props.keys() - _ATTRIBUTION_KEYS:
            del model.metadata_props[key]
        ClearMetadataAndDocStringPass()(model)  # It covers graphs and nodes, but not values.
        for graph in model.graphs():
            graph.name = "graph"
            node_outputs = [output for node in graph for output in node.outputs]
            for value in [*graph.inputs, *graph.initializers.values(), *node_outputs]:
                _clear_value_annotations(value)
        return ir.passes.PassResult(model, modified=True)


def _clear_value_annotations(value: ir.Value) -> None:
    value.doc_string = None
    value.metadata_props.clear()
    tensor = value.const_value
    if isinstance(tensor, ir.TensorProtoTensor):
        tensor.metadata_props.clear()
        # onnx-ir serializes such a tensor by copying the message that it was read from.
        tensor.raw.ClearField("doc_string")
        tensor.raw.ClearField("metadata_props")
