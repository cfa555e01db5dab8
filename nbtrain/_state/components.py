"""The kinds of state that a run has. To add one, write a `Component` and list it in `COMPONENTS`."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nbtrain._build.builder import Builder
from nbtrain._build.parts import Parts
from nbtrain._build.settings import OF_THE_LINE
from nbtrain._compat.huggingface import merged_adapters, put_merged_adapters
from nbtrain._loop.loop import Loop
from nbtrain._nested import deep_copy, map_tensors, uncompiled, unwrap
from nbtrain._state.differences import averaging, is_other_kind, later_averages
from nbtrain._step import switching
from nbtrain._step.groups import Group
from nbtrain._step.objective import Objective
from nbtrain._step.placing_state import load_optimizer
from nbtrain.io._classic import reduction_factor, set_reduction_factor
from nbtrain.io._plain import is_savable
from nbtrain.io._weights import load_weights, match_weights, weights_of
from nbtrain.optim._submodules import SUBMODULE

State = dict[str, Any]  # a file stores the keys of its entry "run" under "nbtrain"


class Run(NamedTuple):
    parts: Parts
    loop: Loop
    is_own_copy: bool = True  # the state to restore was captured from this model, so it is known to fit


class Component:
    """A kind of state. If the user can change it between calls, it has a `name` for messages and for edits."""

    name = ""
    runs_users_code = False  # to restore it, so a trial first makes sure that it can be restored

    def capture(self, run: Run, state: State) -> None:
        """Add its entries. They may alias live tensors."""

    def restore(self, run: Run, state: State) -> None:
        """Put copies of its entries in place."""

    def look(self, builder: Builder) -> Any:
        """A cheap value that differs after a change by hand."""

    def as_edit(self, parts: Parts, before: Any, now: Any) -> Any:
        """From two looks, what `make_edit` needs to make the change again. None if no replay can."""

    def make_edit(self, parts: Parts, edit: Any) -> None:
        pass


class Position(Component):
    def capture(self, run: Run, state: State) -> None:
        state["run"].update(run.loop.state_dict(), ranks=run.parts.hardware.ranks.size)

    def restore(self, run: Run, state: State) -> None:
        run.loop.load_state_dict(state["run"])


class Settings(Component):
    """Other settings mean other `Parts`, so the caller puts them in place before it restores the rest."""

    name = "settings"
    _values = operator.itemgetter(*OF_THE_LINE)

    def capture(self, run: Run, state: State) -> None:
        state["settings"] = {name: vars(run.parts.settings)[name] for name in OF_THE_LINE}

    def look(self, builder: Builder) -> Any:
        return self._values(vars(builder.parts.settings))

    def as_edit(self, parts: Parts, before: Any, now: Any) -> Any:
        return {name: new for name, old, new in zip(OF_THE_LINE, before, now, strict=True) if new != old}


class Attributes(Component):
    """The attributes, and the knobs that write some. Both come before the weights, in case a knob writes a buffer."""

    def capture(self, run: Run, state: State) -> None:
        state["run"]["options"] = run.parts.objective.attributes.state()
        state["run"]["knobs"] = {name: knob.edited for name, knob in run.parts.knobs.items() if knob.edited is not None}

    def restore(self, run: Run, state: State) -> None:
        own, ranks = state["run"], run.parts.hardware.ranks
        of_ranks = own.get("options_of_ranks") or []
        of_rank = of_ranks[ranks.rank] if len(of_ranks) == ranks.size else {}
        has_reset = run.parts.objective.attributes.put(own.get("options", {}) | of_rank)
        for name, knob in run.parts.knobs.items():
            if (value := own["knobs"].get(name)) != knob.edited or (has_reset and value is not None):
                knob.turn(value)


class Layers(Component):
    """No file holds the layers. A snapshot has a `Structure`, which the caller puts in place."""

    name = "layers"

    def look(self, builder: Builder) -> Any:
        return builder.structure


class Weights(Component):
    name = "weights"

    def capture(self, run: Run, state: State) -> None:
        model = run.parts.objective.model
        state["model"], state["r"] = weights_of(model), reduction_factor(model)
        state["run"]["merged"] = merged_adapters(model)

    def restore(self, run: Run, state: State) -> None:
        match = match_weights(model := run.parts.objective.model, state["model"])
        match.require_all(Path("The snapshot"))
        put_merged_adapters(model, state["run"].get("merged"))
        load_weights(model, match.fitting, is_own_copy=run.is_own_copy)
        set_reduction_factor(model, state["r"])

    def look(self, builder: Builder) -> Any:
        return builder.tensor_versions()


class FrozenLayers(Component):
    name = "frozen layers"

    def capture(self, run: Run, state: State) -> None:
        state["run"]["trainable"] = run.parts.modes.changed_flags()

    def restore(self, run: Run, state: State) -> None:
        self.make_edit(run.parts, state["run"]["trainable"])

    def look(self, builder: Builder) -> Any:
        return [parameter.requires_grad for parameter in builder.parts.updater.parameters]

    def as_edit(self, parts: Parts, before: Any, now: Any) -> Any:
        return parts.modes.changed_flags()

    def make_edit(self, parts: Parts, edit: Any) -> None:
        parts.modes.put_flags(edit)


class Modes(Component):
    name = "modes"

    def capture(self, run: Run, state: State) -> None:
        state["run"]["modes"] = run.parts.modes.current()

    def restore(self, run: Run, state: State) -> None:
        self.make_edit(run.parts, state["run"]["modes"])

    def look(self, builder: Builder) -> Any:
        return builder.parts.modes.current()

    def as_edit(self, parts: Parts, before: Any, now: Any) -> Any:
        return now

    def make_edit(self, parts: Parts, edit: Any) -> None:
        parts.modes.put(edit)


class Optimizers(Component):
    """The optimizers, their schedules and the scaler. An optimizer whose entry is None is left as it is."""

    name = "optimizer options"

    def capture(self, run: Run, state: State) -> None:
        groups, scaler = run.parts.groups, run.parts.objective.precision.scaler
        names = {parameter: name for name, parameter in _named_parameters(run.parts.objective).items()}
        state["optimizers"] = [group.optimizer.state_dict() for group in groups]
        state["scaler"] = None if scaler is None else scaler.state_dict()
        state["run"]["groups"] = [{**group.state_dict(), "members": _members(group, names)} for group in groups]

    def restore(self, run: Run, state: State) -> None:
        for group, optimizer, saved in zip(run.parts.groups, state["optimizers"], state["run"]["groups"], strict=False):
            if optimizer is not None and is_other_kind(group, saved):
                group.optimizer.state.clear()
            elif optimizer is not None:
                _regroup(group, saved, optimizer, run.parts.objective)
                load_optimizer(group.optimizer, optimizer)
                group.load_state_dict(saved)
        if (scaler := run.parts.objective.precision.scaler) is not None and state["scaler"]:
            scaler.load_state_dict(dict(state["scaler"]))

    def look(self, builder: Builder) -> Any:
        return [[{**part, "params": None} for part in group.optimizer.param_groups] for group in builder.parts.groups]

    def as_edit(self, parts: Parts, before: Any, now: Any) -> Any:
        return [[_numbers_in(part) for part in own] for own in now] if is_savable(now) else None

    def make_edit(self, parts: Parts, edit: Any) -> None:
        for group, options in zip(parts.groups, edit, strict=False):
            for part, own in zip(group.optimizer.param_groups, options, strict=False):
                part.update(own)


class OptimizerStates(Component):
    """`Optimizers` saves these. This tells when the user has cleared them, or has loaded others."""

    name = "optimizer states"

    def look(self, builder: Builder) -> Any:
        states = (getattr(group.optimizer, "state", None) or {} for group in builder.parts.groups)
        return [[id(own) for own in state.values() if isinstance(own, dict) and own] for state in states]


class StateDicts(Component):
    """The `state_dict` of the recipe, and of each loss and callback."""

    runs_users_code = True

    def capture(self, run: Run, state: State) -> None:
        own = state["run"]["parts"] = {name: part.state_dict() for name, part in run.parts.stateful.items()}
        state["run"]["averages"] = averaging(run.parts)
        state["run"]["on_device"] = {name: _on_device(own[name]) for name in own if run.parts.hardware.accelerators}

    def restore(self, run: Run, state: State) -> None:
        for name, part in run.parts.stateful.items():
            if name in state["run"]["parts"]:
                flags = state["run"].get("on_device", {}).get(name, ())
                part.load_state_dict(_placed(state["run"]["parts"][name], flags, run.parts.hardware.device))
        for name in later_averages(run.parts, state):
            run.parts.stateful[name].empty()


class TrainingWeights(Component):
    """The training weights of an optimizer with modes. They go back after `EMA` has taken its averages out."""

    def restore(self, run: Run, state: State) -> None:
        entries = zip(run.parts.groups, state["optimizers"], state["run"]["groups"], strict=False)
        for number, (group, optimizer, saved) in enumerate(entries):
            if optimizer is not None and not is_other_kind(group, saved):
                switching.resume_training(group, state["run"].get("training_weights", {}).get(number))


class Data(Component):
    name = "training data"

    def capture(self, run: Run, state: State) -> None:
        data, progress = run.parts.data, run.loop.progress
        state["run"]["data_edits"] = data.edits.state()
        state["run"]["data"] = None if data.train is None else data.train.state_at(progress.epoch, progress.batch)

    def restore(self, run: Run, state: State) -> None:
        if (train := run.parts.data.train) is not None:
            rank, of_ranks = run.parts.hardware.ranks.rank, state["run"].get("data_of_ranks")
            own = of_ranks[rank] if rank and of_ranks else state["run"]["data"]
            train.restore(run.loop.progress.epoch, run.loop.progress.batch, own or [[], []])

    def look(self, builder: Builder) -> Any:
        return (train := builder.parts.data.train) and train.samples


# In the order in which they are restored.
COMPONENTS = (
    Position(),
    Settings(),
    Attributes(),
    Layers(),
    Weights(),
    FrozenLayers(),
    Modes(),
    Optimizers(),
    OptimizerStates(),
    StateDicts(),
    TrainingWeights(),
    Data(),
)


def _numbers_in(options: dict[str, Any]) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        return all(map(is_number, value)) if type(value) is tuple else isinstance(value, int | float)

    return {name: value for name, value in options.items() if is_number(value)}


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
    if "members" not in saved and count == len(own) + 1:  # a file may lack the names, but one group can be told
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
