"""What a forked child process may do with the backends that its parent has used."""

import ctypes
import os
from weakref import WeakSet

from dnnpipe.errors import BackendError
from dnnpipe.infer.backends.targets import BackendTarget

_initializing_pids: dict[str, int] = {}
_parent_objects: WeakSet[object] = WeakSet()


def is_fork_safe(target: BackendTarget) -> bool:
    """OpenVINO's threads and a device's context stay in the parent: a child would wait for ever."""
    return target.backend == "opencv" and target.is_cpu


def validate_process(target: BackendTarget) -> None:
    """Raise if this process inherited the backend. Otherwise, record that it starts it here."""
    pid = os.getpid()
    if not is_fork_safe(target) and _initializing_pids.setdefault(target.backend, pid) != pid:
        raise BackendError(
            f"{target} cannot run in a process that was forked after its parent had used that "
            f"backend. Start workers with the 'spawn' or 'forkserver' method, or create the "
            f"Classifier only after the fork"
        )


def leak_in_forked_children(owner: object) -> None:
    """Never destroy `owner` in a child, where its destructors would join the parent's threads."""
    _parent_objects.add(owner)


def _leak_parent_objects() -> None:
    for owner in _parent_objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_parent_objects)
