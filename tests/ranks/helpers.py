import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import ROOT, flags


def _launch(options, module, arguments, cwd):
    """A rank that waits for ever ends in the time-out."""
    if sys.platform == "win32":
        pytest.skip("names the loopback interface")
    launcher = f"torch.distributed.run --local-addr 127.0.0.1 {options}"
    argv = [sys.executable, "-m", *launcher.split(), "-m", module, *flags(*arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(
        argv, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400
    )


def torchrun(module, *arguments):
    """Two real processes on loopback."""
    options = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = _launch(options, module, arguments, ROOT)
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout


def torchrun_nodes(folders, module, *arguments):
    """The multi-node command on loopback, with a working folder for each node's own disk."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nnodes {len(folders)} --master-addr 127.0.0.1 --master-port {port} --node-rank"
    with ThreadPoolExecutor(len(folders)) as pool:
        nodes = [
            pool.submit(_launch, f"{options} {node}", module, arguments, folder)
            for node, folder in enumerate(folders)
        ]
    return [node.result() for node in nodes]
