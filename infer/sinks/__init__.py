"""Destinations for predictions: text formats, annotated images, directories, a window."""
