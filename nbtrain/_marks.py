"""Note how objects stand in memory, so that a trial can be undone with all its traces.

A mark covers every attribute, a library's private ones too, and a module's hooks and layers. So a flag goes back
together with the thing that it describes.
"""

import functools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn

from nbtrain._generators import is_generator, put_state, state_of
from nbtrain._internals import OF_ANY_MODULE, layers_of

PutBack = Callable[[], None]
_DEEPEST, _LONGEST = 3, 1000  # levels of containers, and the items of one that is looked into
_MOST_VALUES = 2**20  # of a tensor or array that is copied without being asked for
_CONTAINERS = (list, dict, set, deque)


class Mark:
    def __init__(self) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._classes: list[tuple[nn.Module, type, dict[str, property] | None]] = []
        self._steps: list[PutBack] = []

    def add_object(self, holder: Any, left_alone: Collection[str] = ()) -> None:
        attributes, is_module = getattr(holder, "__dict__", None), isinstance(holder, nn.Module)
        if not isinstance(attributes, dict) or (is_module and _is_lazy(holder)):  # its first pass cannot be undone
            return
        if is_module:
            self._add_class(holder)
        if left_alone:
            self._steps.append(functools.partial(_put_others, attributes, dict(attributes), left_alone))
        else:
            self._containers.append((attributes, dict(attributes)))
        for name, value in attributes.items():
            if not (is_module and name in OF_ANY_MODULE):
                if name not in left_alone:
                    self.add_value(value)
            elif isinstance(value, _CONTAINERS):  # hooks, layers, parameters and buffers
                self._containers.append((value, value.copy() if value else ()))

    def _add_class(self, module: nn.Module) -> None:
        """A parametrization, such as weight norm, gives a module its own class, with a property for each weight."""
        is_parametrized = "parametrizations" in layers_of(module)
        self._classes.append((module, type(module), _properties(type(module)) if is_parametrized else None))

    def add_attribute(self, attributes: dict[str, Any], name: str) -> None:
        """One attribute of any size. To be quick, a long list is taken to change only by growing."""
        if name not in attributes:
            self._steps.append(functools.partial(attributes.pop, name, None))
            return
        self._steps.append(functools.partial(attributes.__setitem__, name, value := attributes[name]))
        if type(value) is list and len(value) > _LONGEST:
            self._steps.append(functools.partial(value.__delitem__, slice(len(value), None)))
        else:
            self.add_value(value, most=np.inf)

    def add_value(self, value: Any, depth: int = _DEEPEST, most: float = _MOST_VALUES) -> None:
        """What may change inside a value while it stays the same object."""
        if type(value) in (int, float, bool, str, type(None)):
            return
        if isinstance(value, (*_CONTAINERS, tuple)) and type(value).__module__ in ("builtins", "collections"):
            if not isinstance(value, tuple):
                self._containers.append((value, dict(value) if isinstance(value, dict) else list(value)))
            for item in _items(value) if depth > 1 and len(value) <= _LONGEST else ():
                self.add_value(item, depth - 1, most)
        elif type(value) is torch.Tensor:
            if value.grad_fn is None and _is_writable(value) and value.numel() <= most:
                self._steps.append(functools.partial(_put_values, value, value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if type(value) is np.ndarray and value.dtype.kind in "biufc" and value.size <= most:
                self._steps.append(functools.partial(_put_values, value, value.copy()))
        elif is_generator(value):
            self._steps.append(functools.partial(put_state, value, state_of(value)))

    def put_back(self) -> None:
        for module, kind, properties in self._classes:
            if type(module) is not kind:
                module.__class__ = kind
            if properties is not None:
                _put_properties(kind, properties)
        for container, before in self._containers:
            if (container or before) and not _holds(container, before):
                refill(container, before)
        run_all(self._steps)


def mark(holders: Iterable[Any], values: Iterable[Any] = ()) -> PutBack:
    """`values` are covered whatever their size."""
    new = Mark()
    for holder in holders:
        new.add_object(holder)
    for value in values:
        new.add_value(value, most=np.inf)
    return new.put_back


def run_all(steps: Iterable[PutBack]) -> None:
    for step in steps:
        step()


def refill(container: Any, contents: Any) -> None:
    """In place, since others may hold the container too."""
    container.clear()
    if isinstance(container, dict):
        for key, item in dict(contents).items():  # a Counter's `update` would add
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _properties(kind: type) -> dict[str, property]:
    return {name: value for name, value in vars(kind).items() if isinstance(value, property)}


def _put_properties(kind: type, before: dict[str, property]) -> None:
    for name in _properties(kind).keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        setattr(kind, name, value)


def _items(container: Any) -> Iterable[Any]:
    return container.values() if isinstance(container, dict) else container


def _holds(container: Any, before: Any) -> bool:
    is_same = len(container) == len(before) and all(map(operator.is_, container, before))
    return is_same and (not isinstance(container, dict) or all(map(operator.is_, container.values(), before.values())))


def _put_others(attributes: dict[str, Any], before: dict[str, Any], left_alone: Collection[str]) -> None:
    kept = {name: attributes[name] for name in left_alone if name in attributes}
    refill(attributes, {name: value for name, value in before.items() if name not in left_alone} | kept)


def _put_values(array: Any, before: Any) -> None:
    """Only where they differ, since a tensor may lie in memory that cannot be written."""
    if not are_the_same(array, before):
        if isinstance(array, np.ndarray):
            np.copyto(array, before)
        elif array.shape == before.shape:
            array.data.copy_(before)
        else:
            array.data = before


def are_the_same(one: Any, other: Any) -> bool:
    """Of two tensors or two arrays. A NaN equals a NaN."""
    return one.shape == other.shape and bool(((one == other) | ((one != one) & (other != other))).all())


def _is_lazy(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def _is_writable(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)
    return is_dense and not tensor.is_inference() and 0 not in tensor.stride()
