"""Tensors inside nested batches, outputs and state, and models inside wrappers."""

import copy
import dataclasses
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_IMMUTABLE = frozenset({int, float, bool, str, type(None)})


def map_tensors(function: Callable[[Any], Any], value: Any, leaves: Any = torch.Tensor) -> Any:
    """`value` rebuilt with `function` applied to each tensor. The containers keep their types."""
    if isinstance(value, leaves):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        return value._replace(data=(data := function(value.data))).to(data.device)
    return map_children(lambda item: map_tensors(function, item, leaves), value)


def map_children(function: Callable[[Any], Any], value: Any) -> Any:
    """A container rebuilt with `function` applied to each item. Anything else is returned as it is."""
    if isinstance(value, list | tuple):
        items = list(map(function, value))
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        # Filling a copy also reaches the attributes that Hugging Face and pythae outputs keep beside their keys.
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = function(item)
        return result
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        duplicate = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(duplicate, field.name, function(getattr(value, field.name)))
        return duplicate
    return value


def map_outputs(function: Callable[[Any], Any], value: Any) -> Any:
    """As `map_tensors`, and also inside objects that hold tensors, such as a distribution."""
    if type(value) is torch.Tensor:
        return function(value)

    def visit(item: Any, depth: int = 0) -> Any:
        if isinstance(item, torch.Tensor):
            return function(item)
        if isinstance(item, PackedSequence):
            return map_tensors(function, item)
        if isinstance(item, list | tuple | Mapping) or dataclasses.is_dataclass(item):
            return map_children(lambda child: visit(child, depth), item)
        attributes = getattr(item, "__dict__", {})
        if depth > 2 or callable(item) or not any(map(_may_hold_tensors, attributes.values())):
            return item
        duplicate = copy.copy(item)
        vars(duplicate).update({name: visit(child, depth + 1) for name, child in attributes.items()})
        return duplicate

    return visit(value)


def _may_hold_tensors(value: Any) -> bool:
    return isinstance(value, torch.distributions.Distribution) or any(map(torch.is_tensor, tensors_in(value)))


def tensors_in(value: Any) -> Iterator[Any]:
    """Every tensor and array in `value`, in order."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) not in _IMMUTABLE:
                yield from tensors_in(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def deep_copy(state: Any, *, to_cpu: bool = True) -> Any:
    """A copy of nested state that shares nothing with it, with its tensors on the CPU.

    Without `to_cpu` the copy is for undoing a moment's work: tensors stay on their device, and parameters are shared.
    """
    copies: dict[Any, torch.Tensor] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if not to_cpu and tensor.requires_grad and tensor.is_leaf:  # a parameter, which an optimizer knows by identity
            return tensor
        if (memory := memory_of(tensor)) not in copies:  # tied weights stay tied
            copies[memory] = tensor.detach().cpu() if to_cpu and not tensor.is_cpu else tensor.detach().clone()
        return copies[memory]

    return copy_with(copied, state)


def memory_of(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are the same values in the same place."""
    # A subclass that wraps other tensors, as quantized weights do, has no address of its own to know it by.
    address = tensor.data_ptr() if tensor.layout is torch.strided else 0
    return (tensor.device, address, tensor.dtype, tensor.shape, tensor.stride()) if address else id(tensor)


def copy_with(copy_tensor: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A deep copy of nested state in which this function stands for the copying of tensors."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, torch.Tensor):
        return copy_tensor(value)
    if kind in (list, tuple):
        return kind([copy_with(copy_tensor, item) for item in value])
    if kind in (dict, OrderedDict):
        duplicate = kind({key: copy_with(copy_tensor, item) for key, item in value.items()})
        if kind is OrderedDict:
            vars(duplicate).update(copy_with(copy_tensor, vars(value)))  # a state dict's `_metadata`
        return duplicate
    return copy.deepcopy(value)  # many times slower, so it is kept for the rare types


def has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def uncompiled(name: str) -> str:
    """The name of a submodule or a tensor, without what `torch.compile` adds at any depth."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_torchs_loss(criterion: Any) -> bool:
    """One of torch's own classes, and no subclass."""
    return type(criterion).__module__ == "torch.nn.modules.loss"


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any DataParallel, DistributedDataParallel and torch.compile wrappers."""
    while True:
        if isinstance(model, _PARALLEL):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def comes_from(value: Any, package: str) -> bool:
    """Whether a function, or a value's class or one of its bases, is defined in that package."""
    owners = [value] if isinstance(value, types.FunctionType) else type(value).__mro__
    return any(str(owner.__module__).partition(".")[0] == package for owner in owners)


def rows_of(value: Any, size: int, rows: Any) -> Any:
    """One row, or a slice of the rows, of a batch of `size` samples or of its outputs."""
    if isinstance(value, list) and len(value) == size and all(isinstance(item, str) for item in value):
        return value[rows]
    if type(value) is dict:
        return {key: rows_of(item, size, rows) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(rows_of(item, size, rows) for item in value)
    return map_tensors(lambda tensor: tensor[rows] if tensor.dim() and len(tensor) == size else tensor, value)


def sketch(value: Any) -> str:
    """The structure of a batch or an output in a few words, for error messages."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)} items"
    return "None" if value is None else f"an object of type {type(value).__name__}"
