"""One optimizer with its schedule and clipping, and the live edits made to them."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import lr_scheduler

from nbtrain._config.values import jsonable
from nbtrain._nested import frozen
from nbtrain.io._format import MACHINE_FLAGS
from nbtrain.io._plain import is_savable
from nbtrain.optim._configured import schedule_length
from nbtrain.optim._direct import DirectStep


class Group:
    """A schedule knows nothing of edits. It goes on with its own `_raw` rates, and we scale what it sets."""

    def __init__(self, name: str, optimizer: Any, scheduler: Any, *, per_update: bool, holds: bool) -> None:
        self.name, self.optimizer, self.scheduler = name, optimizer, scheduler
        self.loss_key = f"loss_{name}" if name.isdigit() else f"{name}_loss"
        self.per_update = per_update and scheduler is not None
        self.holds = holds or isinstance(scheduler, lr_scheduler.OneCycleLR)  # keep the last rate past the end
        self.is_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        built_with = getattr(optimizer, "defaults", {})
        self.defaults = _savable({key: value for key, value in built_with.items() if key not in MACHINE_FLAGS})
        self.built_rates = [float(part.get("initial_lr", part.get("lr")) or 0) for part in optimizer.param_groups]
        arguments = set(inspect.signature(type(scheduler).__init__).parameters) - {"last_epoch", "lr_lambda"}
        self.built_schedule = jsonable(
            _savable({k: v for k, v in getattr(scheduler, "__dict__", {}).items() if k in arguments})
        )
        self.configured_clip: float | None = None
        self.edited_clip: float | None = None
        self._raw: list[float] | None = None
        self._scales: list[float | None] = []
        self.step_optimizer = DirectStep(optimizer).step
        self.parameters: list[torch.Tensor] = []
        self.refresh()

    def refresh(self) -> None:
        """Look again at the parameters: the user may have added some since the last call."""
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._on_cpu = all([p.is_cpu for p in self.parameters])

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0].get("lr") or 0)

    @property
    def clip(self) -> float | None:
        """The largest gradient norm; None or 0 for no clipping."""
        return self.configured_clip if self.edited_clip is None else self.edited_clip

    @property
    def length(self) -> int | None:
        return schedule_length(self.scheduler)

    def gradient_norm(self) -> torch.Tensor | float:
        gradients = [g.coalesce().values() if g.is_sparse else g for p in self.parameters if (g := p.grad) is not None]
        if not gradients:
            return 0.0
        if self._on_cpu and not self.clip:  # only to be recorded, so it need not be torch's to the last bit
            return math.hypot(*map(torch.Tensor.item, torch._foreach_norm(gradients)))
        return torch.nn.utils.get_total_norm(gradients)

    def clip_gradients(self, norm: torch.Tensor) -> None:
        sparse = any(p.grad is not None and p.grad.is_sparse for p in self.parameters)
        torch.nn.utils.clip_grads_with_norm_(self.parameters, self.clip or 0, norm, foreach=False if sparse else None)

    def rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def scheduled_rates(self) -> list[float]:
        """The rates as they would be without edits."""
        return self._raw or self.rates()

    def set_lr(self, lr: float) -> None:
        """Give the first parameter group this rate, and keep the others in proportion."""
        now = self.rates()
        basis = now if now[0] else [float(g.get("initial_lr", 0)) for g in self.optimizer.param_groups]
        self.set_rates([lr * (rate / basis[0]) if basis[0] else lr for rate in basis])

    def set_rates(self, rates: list[float]) -> None:
        if self.scheduler is not None:
            self._raw = self.scheduled_rates()
            # While the schedule is at zero there is no ratio; it is taken from the schedule's next rate.
            self._scales = [rate / raw if raw else None for rate, raw in zip(rates, self._raw, strict=False)]
        self._write(rates)

    def step_schedule(self, score: float | None = None) -> None:
        scheduler = self.scheduler
        if scheduler is None or (self.is_plateau and score is None):
            return
        if self.holds and (length := self.length) is not None and scheduler.last_epoch + 1 >= length:
            return
        self.optimizer._opt_called = True  # or torch warns after an update that was skipped or made before a load
        if self._raw is None:
            scheduler.step(*([score] if self.is_plateau else []))
            return
        edited = self.rates()
        self._write(self._raw)
        try:
            scheduler.step(*([score] if self.is_plateau else []))
            self._raw = self.rates()
            for index, (raw, scale) in enumerate(zip(self._raw, self._scales, strict=False)):
                if scale is not None:
                    edited[index] = raw * scale
                elif raw:
                    self._scales[index] = edited[index] / raw
        finally:
            self._write(edited)

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "defaults": self.defaults,
            "built_rates": self.built_rates,
            "built_schedule": self.built_schedule,
            "scheduler": None if self.scheduler is None else type(self.scheduler).__name__,
            "schedule": _schedule_state(self.scheduler),
            "raw": self._raw,
            "scales": self._scales,
            "clip": self.edited_clip,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take copies of the edits and, if it is of the same kind, of the schedule's state."""
        self.edited_clip, self._raw, self._scales = state["clip"], None, []
        if state["schedule"] is not None and state["scheduler"] == type(self.scheduler).__name__:
            _load_schedule(self.scheduler, frozen(state["schedule"]))
            self._raw, self._scales = frozen(state["raw"]), list(state["scales"])

    def load_optimizer(self, state: Mapping[str, Any]) -> None:
        """Take a copy of an optimizer's state, but keep our own way of computing, such as `fused`."""
        state = frozen(state)
        if "param_groups" in state and len(state["param_groups"]) == len(self.optimizer.param_groups):
            state["param_groups"] = [
                {**own, **{key: value for key, value in theirs.items() if key not in MACHINE_FLAGS}}
                for own, theirs in zip(self.optimizer.param_groups, state["param_groups"], strict=True)
            ]
        self.optimizer.load_state_dict(state)

    def _write(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate


def _savable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Without functions and objects, which the constructor supplies again."""
    return {key: value for key, value in state.items() if is_savable(value)}


def _schedule_state(scheduler: Any) -> dict[str, Any] | None:
    if not hasattr(scheduler, "state_dict"):
        return None
    state = scheduler.state_dict()
    inner = {k: _schedule_state(v) for k, v in state.items() if isinstance(v, lr_scheduler.LRScheduler)}
    return {**_savable(state), **inner}


def _load_schedule(scheduler: Any, state: dict[str, Any]) -> None:
    for key in list(state):
        if isinstance(inner := getattr(scheduler, key, None), lr_scheduler.LRScheduler):  # a warm-up wrapper's
            _load_schedule(inner, state.pop(key))
    scheduler.load_state_dict(state)
