"""What a released version has stored must open whole, for ever. Never write these samples again."""

import shutil

import pytest
import torch
from torch import nn

from nbtrain import TrainingArgs
from nbtrain.callbacks import EarlyStopping
from support import TESTS, make

NEXT_LOSSES = [0.87366, 0.81374, 0.75095, 1.00507, 0.9359, 1.10654, 0.78174]


class Noise(nn.Module):
    """Dropout draws its mask differently in different builds of torch; `rand` does not."""

    def forward(self, x):
        return x * (1 + self.p * torch.rand_like(x)) if self.training else x


def build(**options):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), Noise(), nn.Linear(8, 3))
    knobs = {"noise": (0.3, (0, 0.9), lambda p: setattr(model[3], "p", p))}
    return make(model, metrics=["accuracy"], knobs=knobs, callbacks=[EarlyStopping(9)], **options)


def test_version_1():
    folder = shutil.copytree(TESTS / "samples/version_1", "old")
    trainer = build(args=TrainingArgs(continue_path=folder), lr=..., batch_size=..., training_seed=...)
    assert (trainer.total_steps_done, trainer.epochs_done, trainer.model[3].p) == (7, 1, 0.1)
    assert (trainer.config.optimizer, trainer.config.lr_scheduler, trainer.config.weight_decay) == (
        "adamw",
        "cosine",
        0.05,
    )
    assert [event.kind for event in trainer.history.events] == ["set", "skip", "pause", "save", "load"]
    assert trainer.best_loss == trainer.history["eval/loss"][0]
    trainer.fit()
    assert trainer.epochs_done == 3
    # These depend on the order of the data and on the noise, so they also freeze how seeds are derived.
    assert trainer.history["train/loss"][7:] == pytest.approx(NEXT_LOSSES, abs=1e-4)
    assert build().load(f"{folder}/best_model.pth.tar")
