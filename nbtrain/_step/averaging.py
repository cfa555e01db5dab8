"""Turn the summed gradients of several batches, on one rank or several, into their weighted mean."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nbtrain._hardware.ranks import Ranks
from nbtrain._step.groups import Group
from nbtrain._step.losses import Tally
from nbtrain._step.overlap import Fit, Overlap, signature_of

_NONE, _DENSE, _SPARSE = 0.0, 1.0, 2.0  # the kinds of gradient


def scale_gradients(group: Group, factor: Any) -> None:
    for parameter in group.parameters:
        if (gradient := parameter.grad) is not None:
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, torch.Tensor) else factor)


class Exchange:
    """What the ranks share in an update. DDP sums the gradients where it can, and otherwise they are summed after."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []  # of all values that any rank has recorded so far
        self._overlap: Overlap | None = None
        self._may_overlap = False  # in this update, and the ranks have not yet agreed whether to
        self._lacking: set[torch.Tensor] | None = None  # after DDP's pass: the parameters without an own gradient

    def begin(self, lone_group: Group | None) -> None:
        """Before an update. `lone_group`: its only optimizer, if it is an ordinary one."""
        parameters = [p for p in lone_group.parameters if p.requires_grad] if lone_group else []
        signature = signature_of(parameters)
        self._may_overlap, self._lacking = signature is not None, None
        if signature is not None and (self._overlap is None or self._overlap.signature != signature):
            self._overlap = None  # its buckets are freed first
            self._overlap = Overlap(parameters)

    def last_backward(self, loss: torch.Tensor, total: float, unit: float, *, may_scale_loss: bool) -> bool:
        """Make a step's last backward pass under DDP, if all ranks can. `total`: the weight of this rank's batches.

        `may_scale_loss`: no earlier batch has left gradients, and fp16 cannot lose small ones.
        """
        overlap = self._overlap
        if overlap is None or not self._may_overlap:
            return False
        if (whole := self._agree(overlap.fit_for(loss), total)) is None:
            return False
        factor = unit / whole
        if may_scale_loss and math.frexp(factor)[0] == 0.5:  # a power of two gives the same bits, and saves a pass
            loss, factor = loss * factor, 1.0
        self._lacking = set(overlap.backward(loss, factor))
        return True

    def _agree(self, fit: Fit, total: float) -> float | None:
        """The weight of all ranks' batches, or None if DDP is not to be used."""
        fits, totals = zip(*self._ranks.gather_numbers([fit, total]), strict=True)
        self._may_overlap = False
        if min(fits) == Fit.OUTDATED:
            self._overlap = None
        return sum(totals) if min(fits) == Fit.YES else None

    def finish(
        self, groups: Sequence[Group], own: Tally, totals: list[float], unit: float | None
    ) -> tuple[list[Tally], list[float]]:
        """Leave the weighted mean in each gradient. Returns every rank's tally, and each group's whole weight."""
        if self._may_overlap:  # this rank has had no last batch, or one without a loss
            self._agree(Fit.NO, 0.0)
        parameters, lacking = [p for group in groups for p in group.parameters], self._lacking
        kinds = [_NONE if lacking and p in lacking else _kind_of(p.grad) for p in parameters]
        tallies, rows = self._gather(own, [*totals, *kinds])
        columns = list(zip(*rows, strict=True))
        totals, kinds = [sum(column) for column in columns[: len(groups)]], list(map(max, columns[len(groups) :]))
        if lacking is not None:
            for parameter in (p for p, kind in zip(parameters, kinds, strict=True) if kind == _NONE):
                parameter.grad = None
            return tallies, totals
        for group, total in zip(groups, totals, strict=True):
            if unit is not None and total:
                scale_gradients(group, unit / total)
        self._sum({p: kind for p, kind in zip(parameters, kinds, strict=True) if kind != _NONE})
        return tallies, totals

    def _gather(self, own: Tally, numbers: list[float]) -> tuple[list[Tally], list[list[float]]]:
        """Names are exchanged only when a rank has a new one. A weight of -1 stands for a name that it lacks."""
        while True:
            names, is_new = self._names, bool(own.sums.keys() - self._names)
            sums, weights = [own.sums.get(name, math.nan) for name in names], [own.weights.get(n, -1) for n in names]
            rows = self._ranks.gather_numbers([is_new, *sums, *weights, *numbers])
            if not any(row[0] for row in rows):
                break
            of_all = self._ranks.gather(list(own.sums))
            self._names = list(dict.fromkeys([*names, *(name for some in of_all for name in some)]))
        tallies = [Tally() for _ in rows]
        for tally, row in zip(tallies, rows, strict=True):
            for name, total, weight in zip(names, row[1:], row[1 + len(names) :], strict=False):
                if weight >= 0:
                    tally.sums[name], tally.weights[name] = total, weight
        return tallies, [row[1 + 2 * len(names) :] for row in rows]

    def _sum(self, kinds: dict[torch.Tensor, float]) -> None:
        """A rank that lacks a gradient which another has adds zeros."""
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in kinds]
        self._ranks.sum(gradients)
        for (parameter, kind), gradient in zip(kinds.items(), gradients, strict=True):
            parameter.grad = gradient.to_sparse(1) if kind == _SPARSE else gradient


def _kind_of(gradient: torch.Tensor | None) -> float:
    return _NONE if gradient is None else _SPARSE if gradient.is_sparse else _DENSE
