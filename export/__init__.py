"""Export: a run directory, a pretrained model or an external network in, a model file out.

`exporter` runs the stages in order:

1. `importers` turn each kind of source into an `ExportedGraph`.
2. `targets` converts it for a device that constrains the graph.
3. `validation` compares its model file in `cv2.dnn` with the source network.
4. `quantization` makes an FP16 or INT8 model file within an accuracy budget.
5. `writer` writes the model file and its side files.

Every edit of a graph is a pass in `passes`.
"""
