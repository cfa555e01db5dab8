"""Changes to a live run: `set`, knobs and `skip_batch`. Each is recorded, so that a rewind can make it again."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from nbtrain._engine.run import Run
from nbtrain._errors import ConfigError, NbtrainError, unknown

OF_OPTIMIZERS = ("lr", "weight_decay", "grad_clip")


@dataclass
class Knob:
    """A live setting of the user's. It takes whole numbers if its value and range are whole."""

    initial: Any
    low: Any
    high: Any
    apply: Callable[[Any], object]
    edited: Any = None

    @property
    def value(self) -> Any:
        return self.initial if self.edited is None else self.edited

    @property
    def is_whole(self) -> bool:
        return all(isinstance(number, int) for number in (self.initial, self.low, self.high))


def checked_knobs(given: Mapping[str, Any] | None) -> dict[str, Knob]:
    """The `knobs` argument: for each name `(value, (low, high), function)`, or a dict with value, range and apply."""
    if not isinstance(given, Mapping | None):
        raise ConfigError(f"knobs must be a dict such as {{'dropout': (0.1, (0, 0.9), function)}}; got {given!r}.")
    knobs = {}
    for name, spec in (given or {}).items():
        if name in OF_OPTIMIZERS or not isinstance(name, str):
            raise ConfigError(f"A knob cannot be called {name!r}; choose another name.")
        try:
            value, (low, high), apply = (
                [spec[k] for k in ("value", "range", "apply")] if isinstance(spec, Mapping) else spec
            )
            knobs[name] = Knob(_number(name, value), _number(name, low), _number(name, high), apply)
            is_sound = callable(apply) and low <= value <= high and low < high
        except (TypeError, ValueError, KeyError):
            is_sound = False
        if not is_sound:
            raise ConfigError(
                f"The knob {name!r} is {spec!r}; expected (value, (low, high), function), with the value in that range."
            )
    return knobs


def _number(name: str, value: Any) -> Any:
    if isinstance(value, np.generic | torch.Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ConfigError(f"{name} must be a finite number; got {value!r}.")
    return value


def checked(run: Run, values: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `set` as plain numbers; those of optimizers as one number, or a dict by group."""
    result: dict[str, Any] = {}
    for name, value in values.items():
        if name in OF_OPTIMIZERS:
            result[name] = _for_groups(run, name, value)
        elif name in run.knobs:
            knob, number = run.knobs[name], _number(name, value)
            if not knob.low <= number <= knob.high or (knob.is_whole and number != int(number)):
                kind = "a whole number " if knob.is_whole else ""
                raise ConfigError(f"{name} must be {kind}from {knob.low} to {knob.high}; got {value!r}.")
            result[name] = int(number) if knob.is_whole else float(number)
        else:
            raise unknown("live setting", name, [*OF_OPTIMIZERS, *run.knobs])
    return result


def _for_groups(run: Run, name: str, value: Any) -> Any:
    groups = {group.name: group for group in run.groups}
    if isinstance(value, list | tuple):
        if len(value) != len(groups):
            raise ConfigError(f"{name} has {len(value)} values, but there are {len(groups)} optimizers.")
        value = dict(zip(groups, value, strict=True))
    shares = (
        {str(key): item for key, item in value.items()} if isinstance(value, Mapping) else dict.fromkeys(groups, value)
    )
    if not shares:
        raise ConfigError(f"There is no optimizer to set {name} for.")
    for key, item in shares.items():
        if key not in groups:
            raise unknown("optimizer", key, groups)
        shares[key] = 0.0 if item is None and name != "lr" else float(_number(name, item))
        if shares[key] < 0:
            raise ConfigError(f"{name} must be 0 or more; got {item!r}.")
        if name != "grad_clip" and name not in groups[key].optimizer.param_groups[0]:
            raise ConfigError(f"{type(groups[key].optimizer).__name__} has no {name}.")
    return shares if isinstance(value, Mapping) else next(iter(shares.values()))


def apply_from_outside(run: Run, values: dict[str, Any]) -> None:
    """A "set" between calls. If an interrupt has left an epoch's end undone, the rate is meant for after that end."""
    progress = run.progress
    is_used_up = (
        progress.phase == "train" and run.train is not None and not run.train.has(progress.epoch, progress.batch)
    )
    apply(run, "set", values)
    if "lr" in values and (is_used_up or progress.phase == "closing"):
        earlier, rates = run.carried.get("lr"), values["lr"]
        if isinstance(rates, dict) and earlier is not None:
            rates = {**(earlier if isinstance(earlier, dict) else {g.name: earlier for g in run.groups}), **rates}
        run.carried = {"lr": rates}


def apply(run: Run, kind: str, values: dict[str, Any], *, is_new: bool = True) -> None:
    """Make and record a "set" or a "skip"."""
    if kind == "skip":
        run.progress.batch += values["batches"]
        run.progress.samples += values["batches"] * ((run.train and run.train.batch_size) or 0)
    else:
        _turn_knobs(run, {name: value for name, value in values.items() if name in run.knobs})
        _edit_optimizers(run, values)
    run.inputs.append((run.progress.step, run.progress.moves, kind, values))
    if is_new:
        run.event(kind, **values)


def _turn_knobs(run: Run, values: dict[str, Any]) -> None:
    """All or none: the user's function may refuse a value."""
    turned = []
    try:
        for name, value in values.items():
            run.knobs[name].apply(value)
            turned.append(run.knobs[name])
    except BaseException:
        for knob in turned:
            knob.apply(knob.value)
        raise
    for name, value in values.items():
        run.knobs[name].edited = value


def _edit_optimizers(run: Run, values: dict[str, Any]) -> None:
    for name in OF_OPTIMIZERS:
        for group in run.groups if name in values else ():
            value = values[name].get(group.name) if isinstance(values[name], dict) else values[name]
            if value is None:
                continue
            if name == "lr":
                group.set_lr(value)
            elif name == "grad_clip":
                group.edited_clip = value
            else:
                parts = group.optimizer.param_groups
                # Biases and norms that the user has exempted from decay stay exempt.
                for part in [part for part in parts if part["weight_decay"]] or parts:
                    part["weight_decay"] = value


def skip_batch(run: Run) -> None:
    """Pass over the next step's batches."""
    progress, source = run.progress, run.train
    count = 0
    if source is not None and progress.phase != "closing":
        while count < run.batches_per_step and source.has(progress.epoch, progress.batch + count):
            count += 1
    if not count:
        raise NbtrainError("There is no batch to skip: this epoch's batches are all used.")
    apply(run, "skip", {"batches": count})


def apply_queued(run: Run) -> None:
    """At a step boundary, do what hooks have asked for: edits first, so that saves hold them."""
    while run.queued:
        queued, run.queued = run.queued, []
        for kind, value in queued:
            if kind == "set":
                apply(run, "set", value)
        for kind, value in queued:
            if kind == "set again":
                apply(run, "set", value, is_new=False)
        if ("best", None) in queued:
            run.saver.keep_best(run)
        if ("tend", None) in queued:
            run.saver.tend(run)
        saves = [value for kind, value in queued if kind == "save"]
        for path in dict.fromkeys(path for path, _ in saves):
            run.saver.save(run, path, automatic=(path, False) not in saves)
