"""Other projects' models and tools, each with its real packages in a side environment."""

import pytest

from support import run_side_tests

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_coqui_tts():
    run_side_tests("coqui-tts", "real_tts.py")


def test_pretrained_models():
    run_side_tests("pretrained", "real_pretrained.py")


def test_lightning():
    run_side_tests("tools", "real_lightning.py")


def test_trackers_and_graphs():
    run_side_tests("tools", "real_tools.py")
