"""Running commands in a network namespace that has only the loopback interface."""

import os
import shlex
import subprocess
import sys

# The equivalent of `ip link set lo up`, for machines that lack `ip`.
ENABLE_LOOPBACK_SCRIPT = """
import fcntl
import socket
import struct

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
"""
UNSHARE_COMMAND = ("unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc")


def start_in_namespace(*commands):
    """Start commands concurrently, under one process that fails if any of them does.

    Killing that process kills every process in the namespace.
    """
    statements = [shlex.join([sys.executable, "-c", ENABLE_LOOPBACK_SCRIPT])]
    for index, command in enumerate(commands):
        statements.append(f"{shlex.join(map(str, command))} & pid{index}=$!")
    statements.append(" && ".join(f"wait $pid{index}" for index in range(len(commands))))

    variables = dict(os.environ)
    if len(commands) > 1:
        variables["GLOO_SOCKET_IFNAME"] = "lo"
    return subprocess.Popen(
        [*UNSHARE_COMMAND, "sh", "-c", "; ".join(statements)],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def run_in_namespace(*commands, timeout):
    """Run commands as `start_in_namespace` does, and return the `CompletedProcess`."""
    with start_in_namespace(*commands) as process:
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
