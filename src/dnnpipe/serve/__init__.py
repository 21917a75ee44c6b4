"""`dnnpipe serve`: model files behind HTTP, on the inference core. It needs no torch."""
