"""For a model under torch's `fully_shard`, which averages the ranks' gradients in every backward pass.

Each pass needs all ranks. A rank without a batch of its own makes the pass on another's, and adds zeros.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from nbtrain._hardware.contact import explaining_loss
from nbtrain._hardware.ranks import Ranks
from nbtrain._metrics import Record
from nbtrain._shards import abandon_pass, refusal, units_of, whole_parameters
from nbtrain._step.exchange.base import Backward, nodes_of, scale_gradients
from nbtrain._step.exchange.summed import Shared
from nbtrain._step.groups import Group
from nbtrain._step.losses import Losses, Tally
from nbtrain._step.objective import Objective


class Sharded(Shared):
    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        super().__init__(objective, ranks)
        self._whole: list[torch.nn.Parameter] | None = None  # those that take gradients
        self._unit = 0.0  # the ranks scale their losses by weight / unit; 0 until a batch has had a weight

    def begin(self, lone_group: Group | None) -> None:
        if self._whole is None:
            self._whole = [one for one in whole_parameters(self._objective.model) if one.requires_grad]
        self._unit = 0.0

    def before_pass(self, batch: Any) -> None:
        self._objective.lead("train_step", batch)

    def backward(self, one: Backward) -> None:
        if one.inputs is not None or one.keeps_graph:
            raise refusal("A loss for each optimizer", "Return one loss, under the key 'loss'.")
        self._propagate(one.loss, one.weight, one.unit)

    def skip(self, losses: Losses) -> None:
        if len(losses.objectives) != 1 or not getattr(losses.objectives[0][0], "requires_grad", False):
            raise refusal("A step that returns no loss", "Return the model's loss with 'weight': 0 instead.")
        self._propagate(losses.objectives[0][0], 0.0, 0.0)

    def _propagate(self, loss: torch.Tensor, weight: float, unit: float) -> None:
        whole, reached = self._whole or [], {getattr(node, "variable", None) for node in nodes_of(loss)}
        unreached = {number for number, parameter in enumerate(whole) if parameter not in reached}
        weights, of_all = zip(*self._objective.wait((weight, unreached)), strict=True)
        self._unit = self._unit or sum(weights) / len(weights)
        for parameter in (whole[number] for number in unreached.difference(set.intersection(*of_all))):
            parameter.grad = torch.zeros_like(parameter)  # FSDP joins the gradients that it finds, by their order
        with contextlib.ExitStack() as hooks, explaining_loss():
            for parameter in () if weight else whole:  # a loss of NaN would spoil a product with 0
                hooks.enter_context(parameter.register_hook(torch.zeros_like))
            (loss * (unit / self._unit) if weight else loss).backward()

    def _stand_in(self, groups: Sequence[Group], batch: Any) -> None:
        objective = self._objective
        with objective.undone(objective.modules()):
            with objective.forward_context():
                result = objective.recipe.train_step(batch, objective.criterion)
            self.skip(Losses(result, 0, groups, None))

    def finish(
        self, groups: Sequence[Group], records: list[Record], tally: Tally, totals: list[Any], unit: Any
    ) -> list[Any]:
        self._objective.wait(None, functools.partial(self._stand_in, groups))
        totals = list(map(sum, self._share(records, tally, totals)))
        for group, total in zip(groups, totals, strict=True):
            if total and (factor := self._unit * self._ranks.size / total) != 1:
                scale_gradients(group, factor)
        return totals

    def norms(self, groups: Sequence[Group]) -> list[Any]:
        rows = self._ranks.gather_numbers(list(map(float, super().norms(groups)))) if groups else []
        return [torch.tensor(math.hypot(*own), device="cpu") for own in zip(*rows, strict=True)]

    def abandon(self) -> None:
        abandon_pass(units_of([self._objective.model]))
        for parameter in self._whole or ():
            parameter.grad = None
