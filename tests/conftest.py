import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from .story import Story

# The tensors are tiny and tests run side by side, so threads only get in each other's way.
# Subprocesses get the same count, which runs need to be equal to the last bit.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or TRL's trainers would report to the hub

collect_ignore = ["collatekit/doctor_scripts"]  # to import one would run it

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("COLLATE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("COLLATE_DATA doesn't name a folder with the real data sets")
    return Path(folder)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_addoption(parser):
    parser.addoption("--sweep", type=int, metavar="N", help="try N cases in each property test")
    parser.addoption("--inductor", action="store_true", help="really compile each masked net")


def pytest_configure(config):
    config.pluginmanager.register(Story(config))
    if count := config.getoption("--sweep"):
        settings.register_profile("sweep", settings.get_profile("quick"), max_examples=count)
        settings.load_profile("sweep")
