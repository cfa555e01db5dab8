"""Autocast, and the gradient scaler that fp16 needs."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from nbtrain._config import TrainerConfig
from nbtrain._seeding import CPU

_NO_CONTEXT = contextlib.nullcontext()
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Precision:
    """Chosen by the settings, the device and the weights. A scaler can only serve weights that are not half."""

    def __init__(
        self, config: TrainerConfig, device: torch.device, model: nn.Module, notice: Callable[[str], None]
    ) -> None:
        weights = {p.dtype for p in model.parameters()}
        trained = {p.dtype for p in model.parameters() if p.requires_grad}
        by_weights = next((name for name, dtype in _DTYPES.items() if dtype in weights), None)
        name = config.precision or by_weights or ("bf16" if device is CPU else "fp16")
        if config.mixed_precision and name == "fp16" and torch.bfloat16 in trained and device is not CPU:
            notice("The weights are bf16, so training runs in bf16. For precision='fp16', call model.float() first.")
            name = "bf16"
        if torch.float16 in trained:
            notice(
                "The trainable weights are fp16, in which small gradients and updates are lost. To train in fp16 "
                "safely, call model.float() and pass precision='fp16'."
            )
        self._device = device.type
        self.dtype = _DTYPES[name] if config.mixed_precision else None
        is_scaled = self.dtype is torch.float16 and torch.float16 not in trained
        self.scaler = torch.amp.GradScaler(device.type) if is_scaled else None

    def is_like(self, other: "Precision") -> bool:
        return (self._device, self.dtype, self.scaler is None) == (other._device, other.dtype, other.scaler is None)

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return _NO_CONTEXT if self.dtype is None else torch.autocast(self._device, self.dtype)
