"""The state of a whole run. Saving, resuming, rewinding and `find_lr` share it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nbtrain._build.parts import Parts
from nbtrain._build.settings import OF_THE_LINE
from nbtrain._compat.huggingface import merged_adapters, put_merged_adapters
from nbtrain._config import TrainerConfig
from nbtrain._config.fields import LATER
from nbtrain._loop.loop import Loop
from nbtrain._nested import deep_copy, map_tensors, tensors_in, uncompiled, unwrap
from nbtrain._results import StepResult
from nbtrain._scratch import copy_aside
from nbtrain._step import switching
from nbtrain._step.groups import Group
from nbtrain._step.objective import Objective
from nbtrain.io._classic import reduction_factor, set_reduction_factor
from nbtrain.io._format import Saved
from nbtrain.io._weights import match_weights, weights_of
from nbtrain.optim._submodules import SUBMODULE

State = dict[str, Any]


def capture(parts: Parts, loop: Loop) -> State:
    """The state, aliasing live tensors: pass it through `deep_copy` to keep it. The keys of "run" are stored."""
    model, scaler, train = parts.objective.model, parts.objective.precision.scaler, parts.data.train
    of_parts = {name: part.state_dict() for name, part in parts.stateful.items()}
    names = {parameter: name for name, parameter in _named_parameters(parts.objective).items()}
    return {
        "model": weights_of(model),
        "optimizers": [group.optimizer.state_dict() for group in parts.groups],
        "r": reduction_factor(model),
        "scaler": None if scaler is None else scaler.state_dict(),
        "settings": {name: vars(parts.settings)[name] for name in OF_THE_LINE},
        "run": {
            **loop.state_dict(),
            "groups": [{**group.state_dict(), "members": _members(group, names)} for group in parts.groups],
            "modes": parts.modes.current(),
            "trainable": parts.modes.changed_flags(),
            "options": parts.options.state(),
            "merged": merged_adapters(model),
            "knobs": {name: knob.edited for name, knob in parts.knobs.items() if knob.edited is not None},
            "parts": of_parts,
            "on_device": {name: _on_device(of_parts[name]) for name in of_parts if parts.hardware.accelerators},
            "data_edits": parts.data.edits.state(),
            "data": None if train is None else train.state_at(loop.progress.epoch, loop.progress.batch),
        },
    }


def capture_for_file(parts: Parts, loop: Loop) -> State:
    """As `capture`, but with the weights that are evaluated, where an optimizer or a callback has others for that."""
    if not (switching.with_modes(parts.groups) or parts.averages):
        return capture(parts, loop)
    with switching.for_evaluation(parts.groups) as training_weights, switching.applied(parts.averages):
        state = copy_aside(capture(parts, loop))
    state["run"]["training_weights"] = copy_aside(training_weights)
    return state


def size_of(state: State) -> int:
    """In bytes, roughly."""
    return sum(tensor.nbytes for tensor in tensors_in(state) if not getattr(tensor, "is_sparse", False))


def state_in(saved: Saved) -> State:
    """The state in a file of ours."""
    own, defaults = saved.own or {}, TrainerConfig()
    read = {name: value for name, value in own["settings"].items() if name not in unread_in(own)}
    settings = {name: read.get(name, defaults[name]) for name in OF_THE_LINE}
    common = {"r": saved.contents.get("r"), "scaler": saved.contents.get("scaler"), "settings": settings}
    return {"model": saved.weights, "optimizers": saved.states("optimizer"), **common, "run": saved.own}


def unread_in(own: Mapping[str, Any]) -> set[str]:
    """The names among a file's settings that were the user's own, and no settings of ours."""
    return set(own.get("unread", [name for name in LATER if name in own["settings"]]))


def restore(parts: Parts, loop: Loop, state: Mapping[str, Any], last: StepResult | None = None) -> None:
    """Put copies of a state in place. An optimizer's entry may be None, to leave that optimizer as it is."""
    own, model, scaler = state["run"], parts.objective.model, parts.objective.precision.scaler
    match = match_weights(model, state["model"])
    match.require_all(Path("The snapshot"))
    loop.load_state_dict(own, last)
    for name, knob in parts.knobs.items():  # before the weights, in case a knob writes to a buffer
        if own["knobs"].get(name) != knob.edited:
            knob.turn(own["knobs"].get(name))
    parts.options.put(own.get("options", {}))
    put_merged_adapters(model, own.get("merged"))
    unwrap(model).load_state_dict(match.fitting, strict=False)
    set_reduction_factor(model, state["r"])
    parts.modes.put(own["modes"])
    parts.modes.put_flags(own["trainable"])
    for group, optimizer, saved in zip(parts.groups, state["optimizers"], own["groups"], strict=False):
        if optimizer is not None:
            _regroup(group, saved, optimizer, parts.objective)
            group.load_optimizer(optimizer)
            group.load_state_dict(saved)
    if scaler is not None and state["scaler"]:
        scaler.load_state_dict(dict(state["scaler"]))
    for name, part in parts.stateful.items():
        if name in own["parts"]:
            flags = own.get("on_device", {}).get(name, ())
            part.load_state_dict(_placed(own["parts"][name], flags, parts.hardware.device))
    for number, (group, optimizer) in enumerate(zip(parts.groups, state["optimizers"], strict=False)):
        if optimizer is not None:  # after a callback has taken its averages out of the model
            switching.resume_training(group, own.get("training_weights", {}).get(number))
    if parts.data.train is not None:
        parts.data.train.restore(loop.progress.epoch, loop.progress.batch, own["data"] or [[], []])


def _named_parameters(objective: Objective) -> dict[str, Any]:
    named = {uncompiled(name): p for name, p in unwrap(objective.model).named_parameters()}
    for number, criterion in enumerate(objective.criteria()):
        named |= {f"loss {number}:{uncompiled(name)}": p for name, p in criterion.named_parameters()}
    return named


def _members(group: Group, names: Mapping[Any, str]) -> list[list[str | None]]:
    return [[names.get(parameter) for parameter in part["params"]] for part in group.optimizer.param_groups]


def _regroup(group: Group, saved: Mapping[str, Any], optimizer: Any, objective: Objective) -> None:
    """Give an optimizer the parameter groups that were added in the saved run, and drop those that were not."""
    count = len(optimizer["param_groups"]) if "param_groups" in optimizer else None
    own, members = group.optimizer.param_groups, saved.get("members", [])
    if any(SUBMODULE in part for part in (*own, *optimizer.get("param_groups", ()))):
        named = _named_parameters(objective)
        outside = (
            [p for p in group.parameters if p not in set(named.values())]
            if any(None in names for names in members)
            else []
        )
        if members and all(name is None or name in named for names in members for name in names):
            group.put_members([[named[name] if name else outside.pop(0) for name in names] for names in members])
        return
    if count in (None, len(own)) or len(saved["built_rates"]) != len(group.built.rates):
        return
    named = _named_parameters(objective)
    added = saved.get("members", [])[len(own) :]
    if "members" not in saved and count == len(own) + 1:  # the first release kept no names, but one group can be told
        owned = set(group.parameters)
        added = [[name for name, parameter in named.items() if parameter not in owned]]
    if all(name in named for names in added for name in names):
        group.regroup(count, [[named[name] for name in names] for names in added])


def _on_device(state: Any) -> list[bool]:
    """For each tensor in a part's state, whether it is on an accelerator."""
    flags: list[bool] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        flags.append(not tensor.is_cpu)
        return tensor

    map_tensors(note, state)
    return flags


def _placed(state: Any, flags: Sequence[bool], device: torch.device) -> Any:
    """A copy of a part's state, with its tensors where they were."""
    if not any(flags):
        return deep_copy(state)
    each = iter(flags)
    return map_tensors(lambda tensor: tensor.to(device) if next(each, False) else tensor, deep_copy(state))
