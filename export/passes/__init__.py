"""Graph edits, as named passes on onnx-ir. Each pass's docstring states its rule.

To add one, subclass `NodePass` or `GraphPass` from `base`, and list it in a pipeline such as
`opencv_workarounds.OPENCV_WORKAROUNDS` or `simplify.SIMPLIFY_PASSES`.
"""
