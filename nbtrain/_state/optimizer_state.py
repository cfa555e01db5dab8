"""Fit saved optimizers and schedules to those that the code has built. Where they differ, the code wins."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from nbtrain._build.arguments import Arguments
from nbtrain._build.parts import Parts
from nbtrain._config.values import jsonable
from nbtrain._loop.loop import Loop
from nbtrain._loop.progress import Progress
from nbtrain._state.capturing import State, restore
from nbtrain._state.differences import is_other_kind
from nbtrain._step.groups import Group
from nbtrain._step.placing_state import load_optimizer
from nbtrain.io._format import Saved
from nbtrain.optim._configured import pick
from nbtrain.optim._submodules import names_in, owner_of, submodules_of

# Options by which an optimizer's kind can be told from its state, for files that do not name it.
_TELLING = {"betas", "dampening", "rho", "alpha", "lr_decay", "etas", "lambd", "history_size"}


def resume(parts: Parts, loop: Loop, state: State, given: Arguments, overruled: list[str], notes: list[str]) -> None:
    """Restore a state of ours, then put back what the code has changed since it was saved."""
    saved_groups = [dict(group) for group in state["run"]["groups"]]
    optimizers = list(state["optimizers"])
    restarted: dict[Group, list[dict[str, Any]]] = {}  # those whose schedule is not the saved one
    for index, (group, saved) in enumerate(zip(parts.groups, saved_groups, strict=True)):
        if is_other_kind(group, saved):
            kind = type(group.optimizer).__name__
            notes.append(f"The saved {saved['optimizer']} state is unused: {kind} starts afresh.")
            optimizers[index], saved["defaults"] = None, group.built.defaults
        # A schedule by name keeps its saved length, whatever `epochs` now is.
        then, now = ((saved["scheduler"], saved["built_schedule"]), (_kind(group), group.built.schedule))
        # Another version of torch may have an argument more, such as `verbose`.
        has_other_arguments = any(then[1][name] != now[1][name] for name in then[1].keys() & now[1].keys())
        differs = then[0] != now[0] or (given.scheduler is not None and has_other_arguments)
        if differs:
            notes.append(f"The schedule was {_described(*then)} and is now {_described(*now)}.")
        if differs or optimizers[index] is None or "lr_scheduler_params" in overruled:
            restarted[group], saved["schedule"] = _options(group), None
        if group.built.by_trainer:  # a default of ours is no wish of the user's
            asked = pick(parts.settings.optimizer_params, index, len(parts.groups), "optimizer_params")
            saved["defaults"] = {k: v for k, v in saved["defaults"].items() if k != "line_search_fn" or k in asked}
        if "grad_clip" in overruled:
            saved["clip"] = None
    restore(
        parts,
        loop,
        {**state, "optimizers": optimizers, "run": {**state["run"], "groups": saved_groups}},
        is_own_copy=False,
    )
    own_notes = notes if given.optimizer is not None else []  # settings have a note already
    for group, saved in zip(parts.groups, saved_groups, strict=True):
        _apply_defaults(group, saved["defaults"], own_notes)
        if group in restarted:
            _catch_up(loop.progress, group, restarted[group], parts.settings.warmup_steps)
        elif (
            "lr" in overruled
            and given.optimizer is None
            and (submodules_of(group.optimizer) or isinstance(parts.settings.lr, dict))
        ):
            _apply_rates_by_submodule(parts, group)
        elif group.built.rates != saved["built_rates"] and len(group.built.rates) == len(saved["built_rates"]):
            own_notes.append(f"The optimizer's rates {group.built.rates} win over the saved {saved['built_rates']}.")
            _apply_rates(group, saved["built_rates"])


def _kind(group: Group) -> str | None:
    return None if group.scheduler is None else type(group.scheduler).__name__


def _described(kind: str | None, arguments: dict[str, Any]) -> str:
    return "none" if kind is None else f"{kind}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _options(group: Group) -> list[dict[str, Any]]:
    """What a schedule has put into the optimizer's parameter groups."""
    keys = ("lr", "initial_lr", "max_lr", "min_lr")
    return [{key: part[key] for key in keys if key in part} for part in group.optimizer.param_groups]


def _apply_defaults(group: Group, saved: Mapping[str, Any], notes: list[str]) -> None:
    for key, value in group.built.defaults.items():
        if key != "lr" and key in saved and jsonable(saved[key]) != jsonable(value):
            notes.append(f"The optimizer's {key}={value!r} wins over the saved {saved[key]!r}.")
            for part in group.optimizer.param_groups:
                if key != "weight_decay" or part[key] or not saved[key]:  # groups exempt from decay stay so
                    part[key] = value


def _apply_rates(group: Group, saved: list[float]) -> None:
    """Where the code has changed a rate, the schedule goes on from the same point, scaled to it."""
    rates = group.rates()
    for index, (now, then, scheduled) in enumerate(
        zip(group.built.rates, saved, group.scheduled_rates(), strict=False)
    ):
        if now != then:
            rates[index] = scheduled * (now / then) if group.scheduler is not None and then else now
    group.set_rates(rates)


def _apply_rates_by_submodule(parts: Parts, group: Group) -> None:
    """As `_apply_rates`, where the code or the saved run has such rates."""
    lr = parts.settings.lr
    rest, asked = pick(lr, parts.groups.index(group), len(parts.groups), "lr"), lr if isinstance(lr, dict) else {}
    group.split(asked, names_in(parts.objective.model))
    wanted = [asked.get(owner_of([name], asked), rest) for name in submodules_of(group.optimizer)]
    first = [part.get("initial_lr") for part in group.optimizer.param_groups]
    is_cyclic = "max_lr" in group.optimizer.param_groups[0]  # its rate is its peak
    first = [part["max_lr"] for part in group.optimizer.param_groups] if is_cyclic else first
    shares = [now / float(then) if then else 1.0 for now, then in zip(group.scheduled_rates(), first, strict=True)]
    group.set_rates([rate * share for rate, share in zip(wanted, shares, strict=True)])


def _catch_up(progress: Progress, group: Group, options: list[dict[str, Any]], warmup: int = 0) -> None:
    """Bring a schedule that has no saved state from where it stands to where the run is."""
    for part, own in zip(group.optimizer.param_groups, options, strict=False):
        part.update(own)
    done = getattr(group.scheduler, "last_epoch", 0)
    for _ in range((progress.step - warmup if group.per_update else progress.epoch) - done):
        group.step_schedule(after_update=group.per_update)


def resume_foreign(
    groups: Sequence[Group], progress: Progress, saved: Saved, lr_is_given: bool, notes: list[str]
) -> None:
    """Take whatever a foreign file has that fits."""
    states, schedules = saved.states("optimizer"), saved.states("scheduler")
    fits = len(states) == len(groups) and all(map(_fits, groups, states))
    if not fits:
        reason = "does not fit this trainer's" if states else "is not in the file"
        notes.append(f"The optimizer state {reason}, so the optimizer starts afresh.")
    for index, group in enumerate(groups):
        options = _options(group)
        schedule = schedules[index] if fits and index < len(schedules) and group.scheduler is not None else None
        takes_schedule = isinstance(schedule, Mapping) and _public(schedule) == _public(group.scheduler.state_dict())
        if fits:
            load_optimizer(group.optimizer, states[index])
        group.load_state_dict(
            {
                "clip": None,
                "raw": None,
                "scales": [],
                "per_update": None,
                "scheduler": _kind(group),
                "schedule": schedule if takes_schedule else None,
            }
        )
        base = float(states[index]["param_groups"][0].get("initial_lr", group.lr)) if fits else None
        if group.scheduler is not None and not takes_schedule:
            _catch_up(progress, group, options)
        elif base and lr_is_given and base != (wanted := float(group.built.defaults["lr"])):
            notes.append(f"Settings given here win over the saved ones: lr={wanted!r} (saved: {base!r}).")
            group.set_lr(wanted * (group.lr / base) if takes_schedule else wanted)


def _public(state: Mapping[str, Any]) -> set[str]:
    return {key for key in state if not key.startswith("_") and key != "verbose"}


def _fits(group: Group, state: Any) -> bool:
    if not isinstance(state, Mapping) or "param_groups" not in state:
        return False
    ours, theirs = group.optimizer.param_groups, state["param_groups"]
    if [len(part["params"]) for part in ours] != [len(part["params"]) for part in theirs]:
        return False
    keys = [key for part in theirs for key in part["params"]]
    same_shapes = all(
        value.dim() == 0 or value.shape == parameter.shape
        for key, parameter in zip(keys, group.parameters, strict=True)
        for value in state["state"].get(key, {}).values()
        if isinstance(value, torch.Tensor)
    )
    return same_shapes and ours[0].keys() & _TELLING == theirs[0].keys() & _TELLING
