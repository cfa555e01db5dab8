"""Other projects' models and tools, each with its real packages in a side environment."""

import shutil

import pytest

from support import ROOT, run_python, run_side_tests, side_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_coqui_tts():
    run_side_tests("coqui-tts", "real_tts.py")


def test_pretrained_models():
    run_side_tests("pretrained", "real_pretrained.py")


def test_lightning():
    run_side_tests("tools", "real_lightning.py")


def test_trackers_and_graphs():
    run_side_tests("tools", "real_tools.py")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/pretrained/*.ipynb")), ids=lambda path: path.name)
def test_a_tutorial_that_downloads_its_model(path):
    report = run_python("-m", "nbtrain.testing", shutil.copy(path, "."), python=side_python("pretrained"))
    assert " passed" in report
