"""The plain attributes of objects, kept so that they can be put back."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

Undo = Callable[[], None]
_DEEPEST = 2  # levels of containers


def mark(holders: Iterable[Any]) -> Undo:
    """The function that it returns puts back each attribute, what its lists and dicts hold, and its generators."""
    steps: list[Undo] = []
    for holder in holders:
        if (attributes := getattr(holder, "__dict__", None)) is not None:
            steps.append(_contents(attributes))
            is_module = isinstance(holder, torch.nn.Module)
            for name, value in attributes.items():
                if not (is_module and name in _OF_ANY_MODULE):
                    steps += _inside(value, _DEEPEST)
    return functools.partial(_run, steps)


def mark_generators(holders: Iterable[Any]) -> Undo:
    values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
    return functools.partial(_run, [step for value in values for step in _of_generator(value)])


def _run(steps: list[Undo]) -> None:
    for step in steps:
        step()


_OF_ANY_MODULE = frozenset(vars(torch.nn.Module())) - {"_modules"}


def _inside(value: Any, depth: int) -> list[Undo]:
    if isinstance(value, list | dict | set | deque) and type(value).__module__ in ("builtins", "collections"):
        items = value.values() if isinstance(value, dict) and depth > 1 and len(value) < 100 else ()
        return [_contents(value), *(step for item in items for step in _inside(item, depth - 1))]
    return _of_generator(value)


def _of_generator(value: Any) -> list[Undo]:
    if isinstance(value, np.random.Generator):
        state = value.bit_generator.state
        return [lambda: setattr(value.bit_generator, "state", state)]
    if isinstance(value, torch.Generator | np.random.RandomState):
        return [functools.partial(value.set_state, value.get_state())]  # type: ignore[arg-type, list-item]
    if type(value) is random.Random:
        own = value.getstate()
        return [lambda: value.setstate(own)]
    return []


def _contents(container: Any) -> Undo:
    before = dict(container) if isinstance(container, dict) else list(container)
    return lambda: refill(container, before)


def refill(container: Any, contents: Any) -> None:
    """In place, since others may hold the container too."""
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(contents)
