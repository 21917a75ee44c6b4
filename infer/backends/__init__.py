"""The libraries and devices that run a model file."""
