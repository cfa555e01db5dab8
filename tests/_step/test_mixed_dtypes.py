"""Models whose weights are in half precision, wholly or in part."""

import pytest
import torch
from torch import nn

from nbtrain import Recipe
from support import data, make

YEARS = data()[0], 2019 + data()[1].float()[:, None]


class Positions(nn.Module):
    """A float32 layer that reads fine inputs, before a bf16 one."""

    def __init__(self, config=None):
        super().__init__()
        self.head, self.fine = nn.Linear(4, 3).bfloat16(), nn.Linear(4, 4)

    def forward(self, x):
        self.given = x
        return self.head(self.fine(x).bfloat16())


def test_a_model_of_two_dtypes_gets_its_inputs_unrounded():
    trainer = make(Positions, shuffle=False)
    trainer.step()
    assert torch.equal(trainer.model.given, data()[0][:8])


class Recurrent(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.trunk, self.head = nn.GRU(4, 8).bfloat16(), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.trunk(x[None])[0][0].float())


class Graph(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        self.layer = nn.Linear(4, 3).bfloat16()

    def forward(self, x, adjacency):
        return adjacency @ self.layer(x)


class OwnStep(Recipe):
    def train_step(self, batch, criterion, optimizer_idx=None):
        return None, {"loss": self.model(*batch).float().pow(2).mean()}


def test_a_half_precision_layer_that_refuses_float32_is_given_half():
    assert make(Recurrent).fit(1).status == "finished"
    assert make(Graph, [(data(8)[0], torch.eye(8))], None, recipe=OwnStep, batch_size=...).fit(1).status == "finished"


def test_every_target_of_an_own_step_keeps_its_digits():
    class TwoTargets(Recipe):
        def train_step(self, batch, criterion, optimizer_idx=None):
            x, first, second = batch
            loss = nn.functional.mse_loss(self.model(x), first) + nn.functional.mse_loss(self.model(x), second)
            return None, {"loss": loss, "least": first.min()}

    trainer = make(nn.Linear(4, 1).bfloat16(), (*YEARS, YEARS[1]), None, recipe=TwoTargets, batch_size=38)
    assert trainer.step().metrics["least"] == pytest.approx(2019, abs=0)
