"""The list of backend implementations. docs/extending.md says how to add one."""

from dnnpipe.infer.backends.base import Backend
from dnnpipe.infer.backends.opencv import OpenCvBackend
from dnnpipe.infer.backends.opencv_openvino import OpenCvOpenVinoBackend
from dnnpipe.infer.backends.openvino import OpenVinoBackend

# Of those that support a target, the first that passes the self-check is used.
BACKENDS: list[type[Backend]] = [OpenCvBackend, OpenCvOpenVinoBackend, OpenVinoBackend]
