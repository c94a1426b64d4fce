import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test processes share the cores; this must precede torch

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# When the garbage collector takes a loader with persistent workers, torch waits this long for each, and not 5 s.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # the libraries have a million objects, which each full collection would go through


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    """A run with no run_dir writes to runs/ in the current folder."""
    monkeypatch.chdir(tmp_path)
