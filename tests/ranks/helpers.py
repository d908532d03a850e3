import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, flags


def torchrun(module, *arguments):
    """Two real processes on loopback. A rank that waits for ever ends in the time-out."""
    if sys.platform == "win32":
        pytest.skip("names the loopback interface")
    launcher = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --local-addr 127.0.0.1"
    argv = [sys.executable, "-m", *launcher.split(), "--rdzv-endpoint", "127.0.0.1:0", "-m", module]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    result = subprocess.run(
        argv + flags(*arguments),
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result.stdout
