import math

import numpy as np
import pytest

from nbtrain._ui.thinning import smoothed, thinned
from support import make, straight


def test_a_one_step_spike_survives_thinning():
    steps, values = np.arange(1.0, 100_001), np.random.default_rng(0).random(100_000)
    values[54_321], values[70_000], values[:3000] = 50, -9, math.nan
    x, y = thinned(steps, values)
    assert len(x) < 1000
    assert (x[np.nanargmax(y)], np.nanmax(y), x[np.nanargmin(y)]) == (54_322, 50, 70_001)
    assert np.nanmedian(smoothed(steps, values)[1]) == pytest.approx(0.5, abs=0.01)


def test_the_plot_has_curves_the_best_point_and_names_as_typed():
    trainer = straight(10, metrics={r"$\nosuch$ <&": "accuracy"})
    figure = trainer.plot(log=True, rates=True)
    assert [ax.get_title("left") for ax in figure.axes] == ["loss", r"$\nosuch$ <&", "learning rate", "gradient norm"]
    drawn = [list(line.get_ydata()) for line in figure.axes[0].lines]
    assert all(
        series in drawn for series in (trainer.history["train/loss"], trainer.history["eval/loss"], [trainer.best_loss])
    )
    assert [ax.get_yscale() for ax in figure.axes[:2]] == ["log", "linear"]
    figure.savefig("plot.svg")


def test_branches_are_drawn_and_an_untrained_run_plots():
    trainer = make()
    assert trainer.plot(log=True, rates=True)._repr_png_().startswith(b"\x89PNG")
    trainer.fit(2)
    trainer.rewind(3)
    ax = trainer.plot().axes[0]
    assert trainer.branches[0].history["eval/loss"] in [list(line.get_ydata()) for line in ax.lines]
    assert ax.get_xlim()[1] >= 10
