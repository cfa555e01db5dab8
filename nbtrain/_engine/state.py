"""The state of a whole run. Saving, resuming, rewinding and `find_lr` share it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from nbtrain._engine import switching
from nbtrain._engine.hooks import for_trainer
from nbtrain._engine.progress import Progress
from nbtrain._engine.run import Run
from nbtrain._nested import frozen, map_tensors, unwrap
from nbtrain.io._classic import reduction_factor, set_reduction_factor
from nbtrain.io._weights import match_weights, weights_of

State = dict[str, Any]


def has_state(part: Any) -> bool:
    return hasattr(part, "state_dict") and hasattr(part, "load_state_dict")


def stateful_parts(run: Run) -> dict[str, Any]:
    """The recipe, callbacks and criteria that have a state. Names survive a class being redefined."""
    # The class weights of torch's own losses are settings of the code, and not state.
    criteria = [one for one in run.criteria() if not type(one).__module__.startswith("torch.nn.modules.loss")]
    parts, counts = {}, Counter[str]()
    for part in filter(has_state, (run.recipe, *(one for one in criteria if one.state_dict()), *run.callbacks)):
        name = type(part).__name__
        counts[name] += 1
        parts[name if counts[name] == 1 else f"{name} {counts[name]}"] = for_trainer(part, run.trainer)
    return parts


def capture_for_file(run: Run) -> State:
    """As `capture`, but with the weights that an optimizer with an eval mode gives the model for use."""
    if not switching.with_modes(run.optimizers()):
        return capture(run)
    with switching.for_evaluation(run.optimizers()):
        state = frozen(capture(run))
    state["run"]["training_weights"] = frozen([[p.detach() for p in group.parameters] for group in run.groups])
    return state


def capture(run: Run) -> State:
    """The state, aliasing live tensors: pass it through `frozen` to keep it. The keys of "run" are stored."""
    progress, scaler = run.progress, run.precision.scaler
    parts = {name: part.state_dict() for name, part in stateful_parts(run).items()}
    return {
        "model": weights_of(run.model),
        "optimizers": [group.optimizer.state_dict() for group in run.groups],
        "r": reduction_factor(run.model),
        "scaler": None if scaler is None else scaler.state_dict(),
        "run": {
            "progress": {name: getattr(progress, name) for name in progress.__slots__},
            "groups": [group.state_dict() for group in run.groups],
            "modes": run.modes.current(),
            "trainable": run.modes.changed_flags(),
            "knobs": {name: knob.edited for name, knob in run.knobs.items() if knob.edited is not None},
            "parts": parts,
            "on_device": {name: _on_device(state) for name, state in parts.items()} if run.accelerators else {},
            "carried": run.carried,
            "data": None if run.train is None else run.train.state_at(progress.epoch, progress.batch),
        },
    }


def restore(run: Run, state: Mapping[str, Any]) -> None:
    """Put copies of a state in place. An optimizer's entry may be None, to leave that optimizer as it is."""
    own = state["run"]
    run.progress = progress = Progress(**frozen(own["progress"]))
    for name, knob in run.knobs.items():  # before the weights, in case a knob writes to a buffer
        edited = own["knobs"].get(name)
        if edited != knob.edited:
            knob.apply(knob.initial if edited is None else edited)
            knob.edited = edited
    match = match_weights(run.model, state["model"])
    match.require_all(Path("The snapshot"))
    unwrap(run.model).load_state_dict(match.fitting, strict=False)
    set_reduction_factor(run.model, state["r"])
    run.modes.put(own["modes"])
    run.modes.put_flags(own["trainable"])
    for group, optimizer, edits in zip(run.groups, state["optimizers"], own["groups"], strict=False):
        if optimizer is not None:
            group.load_optimizer(optimizer)
            group.load_state_dict(edits)
    if run.precision.scaler is not None and state["scaler"]:
        run.precision.scaler.load_state_dict(dict(state["scaler"]))
    for name, part in stateful_parts(run).items():
        if name in own["parts"]:
            part.load_state_dict(_placed(own["parts"][name], own.get("on_device", {}).get(name, ()), run.device))
    run.carried = dict(own.get("carried", {}))
    switching.for_training(run.optimizers())
    with torch.no_grad():
        for group, optimizer, weights in zip(run.groups, state["optimizers"], own.get("training_weights", ())):  # noqa: B905
            for parameter, values in zip(group.parameters, weights, strict=True) if optimizer is not None else ():
                parameter.copy_(values)
    if run.train is not None:
        run.train.restore(progress.epoch, progress.batch, own["data"] or [[], []])


def _on_device(state: Any) -> list[bool]:
    """For each tensor in a part's state, whether it is on an accelerator."""
    flags: list[bool] = []
    map_tensors(lambda tensor: flags.append(not tensor.is_cpu) or tensor, state)  # type: ignore[func-returns-value]
    return flags


def _placed(state: Any, flags: Sequence[bool], device: torch.device) -> Any:
    """A copy of a part's state, with its tensors where they were."""
    if not any(flags):
        return frozen(state)
    each = iter(flags)
    return map_tensors(lambda tensor: tensor.to(device) if next(each, False) else tensor, frozen(state))
