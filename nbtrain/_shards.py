"""Models that torch's `fully_shard` has spread over the ranks, and their tensors, of which each rank has a shard."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from nbtrain._errors import ConfigError


def is_shard(value: object) -> bool:
    return type(value).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """This rank's values of any tensor. They are not copied."""
    if not is_shard(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> torch.Tensor:
    """All ranks call this together."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor()


def is_on_every_rank(tensor: Any) -> bool:
    """Whether no rank's shard of it is empty."""
    length, size = tensor.shape[tensor.placements[0].dim], tensor.device_mesh.size()
    return tensor.numel() > 0 and -(-length // size) * (size - 1) < length


def shard_like(model: Any, values: Any) -> Any:
    """This rank's shard of whole `values`, if the tensor `model` is sharded. Nothing is exchanged."""
    if not is_shard(model) or is_shard(values) or getattr(values, "shape", None) != model.shape:
        return values
    mesh, axis = model.device_mesh, model.placements[0].dim
    start = min(mesh.get_local_rank() * -(-model.shape[axis] // mesh.size()), model.shape[axis])
    own = values.narrow(axis, start, local(model).shape[axis])
    return type(model).from_local(own, mesh, model.placements, shape=model.shape, stride=model.stride())


def units_of(roots: Iterable[nn.Module]) -> list[Any]:
    """The modules that `fully_shard` was called on, the outer ones first."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return [module for root in roots for module in root.modules() if isinstance(module, kind)] if kind else []


def reshard(units: Iterable[Any]) -> None:
    """A forward pass without a backward pass may leave a module with whole weights in place of its parameters."""
    for unit in units:
        unit.reshard()


def abandon_pass(units: list[Any]) -> None:
    """A pass may have been cut short. Older versions of torch have no way to go on from that."""
    for unit in units:
        with contextlib.suppress(AttributeError, RuntimeError):  # only an outermost module takes it
            unit.reset_iter_state()
    reshard(units)


def whole_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The objects that hold the whole weights during a pass, in the same order on each rank. All ranks call this."""
    found: dict[nn.Parameter, None] = {}
    reshard(units := units_of([model]))
    always = set(model.parameters())
    for unit in units:
        unit.unshard()
        found |= {parameter: None for parameter in unit.parameters() if parameter not in always}
        unit.reshard()
    return list(found)


def refusal(what: str, remedy: str) -> ConfigError:
    return ConfigError(f"{what} cannot work on a sharded model. {remedy}")
