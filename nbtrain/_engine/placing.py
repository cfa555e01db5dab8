"""Bring batches to the device, in the types that the model works in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from nbtrain._nested import TARGET_KEYS, map_children, map_tensors, tensors_in
from nbtrain._seeding import CPU

HALF = (torch.float16, torch.bfloat16)
_FLOATS = (*HALF, torch.float32, torch.float64)
_INTEGERS = dict.fromkeys((torch.int8, torch.int16, torch.int32), torch.int64)
_LEAVES = (torch.Tensor, np.ndarray)

Casts = Mapping[torch.dtype, torch.dtype]


class Placer:
    """Moves a nested batch. Floats take the model's dtype, and narrow integers become the int64 that losses need.

    Half precision has too few digits for a target such as a year, so the targets of such a model stay in float32.
    """

    def __init__(self, device: torch.device, model: nn.Module) -> None:
        self._device = device
        kinds = {p.dtype for p in model.parameters() if p.dtype in _FLOATS}
        dtype = next(iter(kinds)) if len(kinds) == 1 else _first_layers_dtype(model)
        self._is_half = dtype in HALF
        self._for_inputs: Casts = _INTEGERS
        if dtype is not None and (len(kinds) == 1 or self._is_half):
            self._for_inputs = _INTEGERS | dict.fromkeys(_FLOATS, dtype)
        elif torch.float64 not in kinds:
            self._for_inputs = _INTEGERS | {torch.float64: torch.float32}
        self._for_targets = _INTEGERS | {torch.float64: torch.float32}
        self._is_mixed = self._is_half and len(kinds) > 1
        self.mixes_dtypes = False  # whether the last batch needs `MixedDtypes` around its step

    def __call__(self, batch: Any) -> Any:
        if self._is_half:
            return self._for_half_precision(batch)
        if type(batch) in (tuple, list) and all([type(item) is torch.Tensor for item in batch]):
            return type(batch)([self._place(item, self._for_inputs) for item in batch])
        return self._nested(batch, self._for_inputs)

    def _for_half_precision(self, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            names = [key for key in batch if key in TARGET_KEYS or str(key).endswith(("labels", "targets"))]
            is_target = [key in names for key in batch]
        else:
            count = len(batch) if isinstance(batch, list | tuple) else 0
            is_target = [0 < index == count - 1 for index in range(count)]
        if any(is_target):
            casts = (self._for_targets if flag else self._for_inputs for flag in is_target)
            placed = map_children(lambda item: self._nested(item, next(casts)), batch)
        else:
            placed = self._nested(batch, self._for_inputs)
        floats = [tensor.dtype for tensor in tensors_in(placed) if tensor.dtype in _FLOATS]
        self.mixes_dtypes = torch.float32 in floats or (self._is_mixed and len(floats) > 1)
        return placed

    def _nested(self, value: Any, casts: Casts) -> Any:
        placed = map_tensors(lambda tensor: self._place(tensor, casts), value, _LEAVES)
        is_opaque = placed is value and not isinstance(value, torch.Tensor) and hasattr(value, "to")
        return value.to(self._device) if is_opaque else placed

    def _place(self, value: Any, casts: Casts) -> Any:
        if not isinstance(value, torch.Tensor):
            if value.dtype.kind not in "biufc":
                return value
            value = torch.from_numpy(np.array(value))
        dtype = casts.get(value.dtype, value.dtype)
        if dtype is value.dtype and (value.is_cpu if self._device is CPU else value.device == self._device):
            return value
        return value.to(self._device, dtype, non_blocking=self._device.type == "cuda")


def _first_layers_dtype(model: nn.Module) -> torch.dtype | None:
    """An adapter is registered after the layer that it adapts, so this is the dtype of the base weights."""
    weights = (module._parameters.get("weight") for module in model.modules())
    return next((weight.dtype for weight in weights if weight is not None and weight.dtype in _FLOATS), None)


class MixedDtypes(TorchFunctionMode):
    """Lets float32 values meet half precision: a loss is taken in float32, and a layer takes its weights' dtype."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_loss = name.endswith("_loss") or "cross_entropy" in name
        if is_loss and any(getattr(arg, "dtype", None) is torch.float32 for arg in args):
            return func(*widened(args), **widened(kwargs))
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            weight = next((arg for arg in (*args[1:], *kwargs.values()) if isinstance(arg, nn.Parameter)), None)
            dtype = getattr(args[0], "dtype", None) if args else None
            if weight is None or dtype not in _FLOATS or dtype is weight.dtype:
                raise
        return func(args[0].to(weight.dtype), *args[1:], **kwargs)


def widened(value: Any) -> Any:
    """`value` with its half-precision tensors in float32, which NumPy and metrics can take."""
    return map_tensors(widen, value)


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
