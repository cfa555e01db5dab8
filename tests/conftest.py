import os
import signal

import pytest
import torch

from nbtrain._seeding import seed_all

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a job in the background with SIGINT ignored
if not os.environ.get("NBTRAIN_REAL_ACCELERATOR"):  # also for the kernels and scripts that the tests start
    os.environ.update(NBTRAIN_DEVICE="cpu", CUDA_VISIBLE_DEVICES="-1")


@pytest.fixture(autouse=True)
def with_the_same_draws():
    """A model that a test builds has the same weights in every run."""
    seed_all(0)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nbtrain._remote.finding.WAIT_SECONDS", 0)


def pytest_collection_modifyitems(items):
    """The longest come first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name != "test_sides.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("NBTRAIN_NO_SKIPS") and "No right here" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Skipped, but NBTRAIN_NO_SKIPS is set: {report.longrepr[-1]}"
    return report
