"""The metrics that have a name."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain._errors import DatasetError
from nbtrain._nested import sketch
from nbtrain.recipes._weighing import as_module


def accuracy(outputs: torch.Tensor, targets: torch.Tensor, criterion: Any) -> tuple[Any, Any]:
    criterion = as_module(criterion)
    ignored = getattr(criterion, "ignore_index", -100)
    if outputs.dim() == 2 and targets.dim() == 1 and outputs.shape[1] > 1 and targets.is_cpu:
        wanted = targets.tolist()  # for a batch of labels, lists are faster than small tensor operations
        count = len(wanted) - wanted.count(ignored)
        return sum(map(operator.eq, outputs.argmax(1).tolist(), wanted)) / max(count, 1), count
    by_class = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss)
    if outputs.numel() == targets.numel():
        is_known = isinstance(criterion, nn.BCELoss | nn.BCEWithLogitsLoss)
        is_wide = outputs.dim() > 1 and outputs.shape == targets.shape and outputs.shape[1] > 1
        if not (is_wide and by_class):
            right = (outputs.reshape(targets.shape) > _threshold(outputs, criterion)) == (targets > 0.5)
            if is_known or not is_wide:
                return right.float().mean(), targets.numel()
            is_one_hot, by_row = (targets.sum(1) == 1).all(), outputs.argmax(1) == targets.argmax(1)
            share = torch.where(is_one_hot, by_row.sum() / by_row.numel(), right.float().mean())
            return share, torch.where(is_one_hot, by_row.numel(), targets.numel())
        guesses, targets = outputs.argmax(1), targets.argmax(1)
    else:
        guesses = outputs.argmax(_class_axis("accuracy", outputs, targets, by_class)).reshape(targets.shape)
    counted = (targets != ignored).sum()
    return (guesses == targets).sum() / counted.clamp(min=1), counted


class MacroF1:
    """The mean of each class's F1, over the classes that occur among the targets or the guesses."""

    def __init__(self) -> None:
        self.criterion: Any = None
        self._counts: Any = None  # for each class: right guesses, and its targets plus its guesses

    def reset(self) -> None:
        self._counts = None

    def update(self, outputs: Any, targets: Any) -> None:
        if not (isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)):
            raise misfit("f1", outputs, targets)
        counts = _counts(outputs, targets, as_module(self.criterion))
        self._counts = counts if self._counts is None else self._counts + counts

    def compute(self) -> Any:
        if self._counts is None:
            return math.nan
        right, all_ = self._counts
        return (2 * right / all_.clamp(min=1)).sum() / (all_ > 0).sum()


def _counts(outputs: torch.Tensor, targets: torch.Tensor, criterion: Any) -> torch.Tensor:
    by_class = isinstance(criterion, nn.CrossEntropyLoss | nn.NLLLoss)
    is_wide = outputs.dim() > 1 and outputs.shape == targets.shape and outputs.shape[1] > 1
    if outputs.numel() != targets.numel():
        axis = _class_axis("f1", outputs, targets, by_class)
        classes, guesses = outputs.shape[axis], outputs.argmax(axis)
    elif is_wide and by_class:
        classes, guesses, targets = outputs.shape[1], outputs.argmax(1), targets.argmax(1)
    else:
        guesses, targets = outputs > _threshold(outputs, criterion), targets > 0.5
        if is_wide:  # each column is a label of its own
            pair = [one.movedim(1, 0).flatten(1) for one in (guesses, targets)]
            return torch.stack([(pair[0] & pair[1]).sum(1), pair[0].sum(1) + pair[1].sum(1)])
        classes = 2
    guesses, targets = guesses.flatten().long(), targets.flatten().long()
    counted = (targets != getattr(criterion, "ignore_index", -100)).long()
    targets, zeros = targets * counted, targets.new_zeros(classes)
    right = zeros.index_add(0, targets, counted * (guesses == targets))
    return torch.stack([right, zeros.index_add(0, targets, counted).index_add(0, guesses, counted)])


def _class_axis(name: str, outputs: torch.Tensor, targets: torch.Tensor, by_class: bool) -> int:
    if outputs.shape[:1] + outputs.shape[2:] == targets.shape and (by_class or outputs.shape[:-1] != targets.shape):
        return 1
    if outputs.shape[:-1].numel() == targets.numel():
        return -1
    raise misfit(name, outputs, targets)


def _threshold(outputs: torch.Tensor, criterion: Any) -> Any:
    """0 for logits and 0.5 for probabilities. Under a loss of the user's own, only the values can tell which."""
    if isinstance(criterion, nn.BCEWithLogitsLoss):
        return 0.0
    is_known = isinstance(criterion, nn.BCELoss | nn.MSELoss | nn.L1Loss)
    return 0.5 if is_known else 0.5 * ((outputs >= 0) & (outputs <= 1)).all()


def mean_error(name: str, power: int) -> Callable[..., tuple[Any, Any]]:
    def metric(outputs: torch.Tensor, targets: torch.Tensor, criterion: Any) -> tuple[Any, Any]:
        if outputs.numel() != targets.numel():
            raise misfit(name, outputs, targets)
        return (outputs.reshape(targets.shape) - targets).abs().pow(power).mean(), targets.numel()

    return metric


def misfit(name: str, outputs: Any, targets: Any) -> DatasetError:
    return DatasetError(
        f"The metric {name!r} cannot compare outputs that are {sketch(outputs)} with targets that are "
        f"{sketch(targets)}. Pass a function (outputs, targets) -> value instead."
    )
