"""Post-training quantization to FP16 or INT8.

INT8 has four stages: `calibration` measures the activations, `quantizer` builds a graph with
chosen layers in INT8, `mixed_precision` chooses which layers stay in float, and `selection` takes
the first candidate that is within the accuracy budget.
"""
