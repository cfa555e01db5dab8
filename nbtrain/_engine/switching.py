"""Optimizers that have a train and an eval mode, as schedule-free ones do, and give the model other weights in each."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch


def with_modes(optimizers: Iterable[Any]) -> list[Any]:
    return [one for one in optimizers if callable(getattr(one, "train", None)) and callable(getattr(one, "eval", None))]


def for_training(optimizers: Iterable[Any]) -> None:
    for optimizer in with_modes(optimizers):
        optimizer.train()


@contextlib.contextmanager
def for_evaluation(optimizers: Iterable[Any]) -> Iterator[None]:
    """Switching there and back rounds the weights, so they are put back from a copy."""
    switched = with_modes(optimizers)
    for_training(switched)
    parameters = [p for optimizer in switched for group in optimizer.param_groups for p in group["params"]]
    before = [(p, p.detach().clone()) for p in parameters if p.requires_grad or p.grad is not None]
    try:
        for optimizer in switched:
            optimizer.eval()
        yield
    finally:
        for_training(switched)
        with torch.no_grad():
            for parameter, values in before:
                parameter.copy_(values)
