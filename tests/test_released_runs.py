"""The engine gives the first release's numbers. Never record the sample again."""

import json

import pytest

from support import TESTS, varied_runs

RECORDED = json.loads((TESTS / "samples/released_runs.json").read_text())


@pytest.mark.parametrize("kind", varied_runs.KINDS)
def test_a_run_gives_the_released_numbers(kind):
    found, expected = varied_runs.numbers(kind), dict(RECORDED[kind])
    if varied_runs.arithmetic() == RECORDED["arithmetic"]:
        assert found == expected
    else:  # another processor rounds differently, and half precision and a high rate magnify that
        assert found.keys() == expected.keys()
        assert found["train/loss"][:4] == pytest.approx(expected["train/loss"][:4], rel=0.02)
