import os

import pytest
import torch

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("NBTRAIN_NO_SKIPS") and "No right here" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"Skipped, but NBTRAIN_NO_SKIPS is set: {report.longrepr[-1]}"
    return report
