"""Decoding and resizing images. `decode` and `resize` are the entry points."""
