"""Turn the summed gradients of several batches, on one rank or several, into their weighted mean."""

from collections.abc import Sequence
from typing import Any

import torch

from nbtrain._hardware.ranks import Ranks
from nbtrain._step.groups import Group


def scale_gradients(group: Group, factor: Any) -> None:
    for parameter in group.parameters:
        if (gradient := parameter.grad) is not None:
            gradient.mul_(factor.to(gradient.device) if isinstance(factor, torch.Tensor) else factor)


def gradient_layouts(groups: Sequence[Group]) -> list[bool | None]:
    """For each parameter, whether its gradient is sparse; None where it has none."""
    return [None if p.grad is None else p.grad.is_sparse for group in groups for p in group.parameters]


def sum_over_ranks(groups: Sequence[Group], layouts: Sequence[list[bool | None]], ranks: Ranks) -> None:
    """`layouts` has every rank's `gradient_layouts`. A rank that lacks a gradient which another has adds zeros."""
    gradients, sparse = [], []
    for parameter, *kinds in zip((p for group in groups for p in group.parameters), *layouts, strict=True):
        if any(kind is not None for kind in kinds):
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            gradients.append(parameter.grad)
            sparse += [parameter] * any(kinds)
    ranks.sum(gradients)
    for parameter in sparse:
        parameter.grad = parameter.grad.to_sparse(1)
