"""Runs a script beside a two-node Ray cluster, inside a network namespace that has only loopback.

A Ray node that starts probes cloud metadata addresses, so none is ever started outside such a namespace.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

ADDRESS = "127.0.0.1:6379"
# With its own process ids too, so that every process of the cluster ends when the script does.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]


def is_available():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
    )


def run(*arguments, timeout=600):
    """Run `python ARGUMENTS` with the cluster at ADDRESS, and return its stdout."""
    with tempfile.TemporaryDirectory() as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}")
        variables = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(Path(__file__).parent)}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        process = subprocess.run(
            [*_UNSHARE, sys.executable, __file__, *arguments],
            env=variables,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


if __name__ == "__main__":
    assert [name for _, name in socket.if_nameindex()] == ["lo"], (
        "this namespace has an interface other than loopback"
    )
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
    from ray.cluster_utils import Cluster  # Ray's own way to run several nodes on one machine

    node = {"num_cpus": 1, "object_store_memory": 10**8, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"gcs_server_port": 6379})
    cluster.add_node(**node)
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:]]).returncode)
