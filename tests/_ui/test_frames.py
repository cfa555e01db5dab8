"""What the chart's page is sent."""

import random

import numpy as np
import pytest

from nbtrain._ui.chart.frames import Frames
from support import make


def take(page, frames, trainer):
    """As store.js does. Returns the number of bytes."""
    size = 0
    for frame, (buffer,) in frames.news(trainer._display.read()):
        size, position = size + len(buffer), 0
        for piece in frame["series"]:
            values = np.frombuffer(buffer, "<f8" if piece["wide"] else "<f4", piece["count"], position)
            position += values.nbytes
            if piece["first"] is None:
                steps = np.frombuffer(buffer, "<u4", piece["count"], position)
                position += steps.nbytes
            else:
                steps = piece["first"] + np.arange(piece["count"])
            page.setdefault((piece["line"], piece["key"]), [])[piece["offset"] :] = zip(steps, values, strict=True)
    return size


@pytest.mark.parametrize("seed", range(3))
def test_the_page_has_the_present_line_after_any_moves(seed):
    chance, trainer, frames, page = random.Random(seed), make(metrics="accuracy"), Frames(), {}
    moves = [
        lambda: trainer.step(chance.randint(1, 9)),
        lambda: trainer.rewind(chance.randint(0, trainer.total_steps_done)),
        lambda: trainer.set(lr=chance.random() / 10),
        lambda: trainer.log("own", chance.random()),
        lambda: trainer.branches and trainer.switch(chance.choice(trainer.branches)),
    ]
    for _ in range(20):
        for move in chance.choices(moves, k=2):
            move()
        take(page, frames, trainer)
        for key in ("train/loss", "eval/accuracy", "lr", "own"):
            history = trainer.history
            expected = list(zip(history.steps(key), history[key], strict=True)) if key in history else []
            assert page.get(("", key), []) == expected


def test_only_what_is_new_is_sent():
    trainer, frames, sizes = make(valid=None), Frames(), []
    for steps in (1, 200):
        trainer.step(steps)
        take({}, frames, trainer)
        trainer.step()
        sizes.append(take({}, frames, trainer))
    assert sizes[0] == sizes[1] > 0 == take({}, frames, trainer)
