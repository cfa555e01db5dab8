"""A run as the files that Coqui Trainer reads: the checkpoint's dict, and config.json."""

import inspect
import json
import warnings
from collections import Counter
from typing import Any

import torch

from nbtrain._compat import coqui
from nbtrain._config.values import has_stand_in, jsonable
from nbtrain._engine.groups import Group
from nbtrain._engine.run import Run
from nbtrain._engine.state import State
from nbtrain._history import History
from nbtrain.io._format import VERSION, common_keys
from nbtrain.io._plain import Unsavable, plain
from nbtrain.optim import NoamLR, StepwiseGradualLR


def checkpoint_of(run: Run, state: State, history: History, inputs: list[Any]) -> dict[str, Any]:
    """The dict to store for a state of this run."""
    progress = state["run"]["progress"]
    epoch = progress["epoch"] - (progress["phase"] == "between" and progress["epoch"] > 0)
    contents = common_keys(state["model"], state["optimizers"], progress["step"], epoch, state["r"])
    if contents["optimizer"] is None:  # Coqui fails on None, but not on a missing key
        del contents["optimizer"]
    schedules = [group["schedule"] for group in state["run"]["groups"]]
    while schedules and schedules[-1] is None:
        schedules.pop()
    config = coqui_config(run)
    reader_has_them = config.get("lr_scheduler") or coqui.implemented(run.model, "get_scheduler")
    contents["scheduler"] = schedules if schedules and None not in schedules and reader_has_them else None
    contents["scaler"], contents["config"] = state["scaler"], config
    if progress["best"] is not None and run.sign > 0:  # or Coqui, going on from here, would replace a better model
        contents["model_loss"] = progress["best"]
    contents["nbtrain"] = {
        "version": VERSION,
        **state["run"],
        "parts": _savable(state["run"]["parts"]),
        "extra_state": {name: value for name, value in state["model"].items() if not isinstance(value, torch.Tensor)},
        "history": history._state(),
        "inputs": inputs,
        "settings": run.settings(),
        "target": [run.target, run.sign],
        "layout": layout(run),
    }
    return contents


def layout(run: Run) -> dict[str, Any]:
    """How the data is cut into steps. A resume is exact only if this is the same."""
    return {"ranks": run.ranks.size, "samples": run.train and run.train.samples, "columns": jsonable(run.columns)}


def _savable(parts: dict[str, Any]) -> dict[str, Any]:
    """One callback's odd state must not cost the user the checkpoint."""
    kept = {}
    for name, state in parts.items():
        try:
            plain(state, f"the state of {name}")
        except Unsavable as error:
            warnings.warn(f"The checkpoint is written without the state of {name}: {error}.", stacklevel=2)
        else:
            kept[name] = state
    return kept


def coqui_config(run: Run) -> dict[str, Any]:
    """The settings in values that Coqui can take. Ours stand under "nbtrain" wherever they differ from those."""
    own = run.settings()
    try:
        return _translated(run, own)
    except Exception:  # no value in a config is worth a checkpoint
        return own


def _translated(run: Run, own: dict[str, Any]) -> dict[str, Any]:
    theirs = {key: value for key, value in own.items() if value is not None or key not in run.config._names()}
    for key in ("optimizer", "optimizer_params", "lr_scheduler", "lr_scheduler_params", "target_loss"):
        theirs.pop(key, None)
    theirs.setdefault("eval_batch_size", run.config.batch_size)
    optimizers = [_optimizer_options(group) for group in run.groups]
    if optimizers and None not in optimizers:
        for index, key in enumerate(("optimizer", "lr", "optimizer_params")):
            values = [options[index] for options in optimizers if options]
            if all(value == values[0] for value in values):
                theirs[key] = values[0]
            elif key == "lr":  # the original Coqui Trainer fails on a list of the others
                theirs[key] = values
    if len(run.groups) == 1:
        theirs["grad_clip"] = run.groups[0].configured_clip or 0.0
        theirs.update(_scheduler_options(run.groups[0]))
    if scheduled := [group for group in run.groups if group.scheduler is not None]:
        theirs["scheduler_after_epoch"] = not scheduled[0].per_update
    replaced = {"optimizer", "optimizer_params", "lr"} if run.given.optimizer is not None else set()
    replaced |= {"lr_scheduler", "lr_scheduler_params"} if run.given.scheduler is not None else set()
    # A config of Coqui's own classes is read back into them, so it keeps its spelling and its None.
    theirs.update({k: jsonable(v) for k, v in coqui.unchanged_fields(run.config).items() if k not in replaced})
    theirs.update({name: None for name in coqui.unset_fields(run.config) if name not in theirs})
    folded = {key: _lower(value) if key in ("optimizer", "lr_scheduler") else value for key, value in theirs.items()}
    absent: dict[str, Any] = {"optimizer_params": {}, "lr_scheduler_params": {}}
    return {**theirs, "nbtrain": {k: v for k, v in own.items() if folded.get(k, absent.get(k)) != v}}


def config_json(run: Run) -> bytes:
    # Mozilla TTS takes the // of a URL for a comment.
    return json.dumps(coqui_config(run), indent=4).replace("//", r"\/\/").encode() + b"\n"


def _lower(name: Any) -> Any:
    return [item.lower() for item in name] if isinstance(name, list) else name and name.lower()


def _optimizer_options(group: Group) -> tuple[str, float, dict[str, Any]] | None:
    kind = type(group.optimizer)
    if getattr(torch.optim, kind.__name__, None) is not kind:
        return None
    defaults, taken = jsonable(group.defaults), inspect.signature(kind).parameters
    lr = defaults.pop("lr")
    return kind.__name__, lr, {k: v for k, v in defaults.items() if k in taken and v != jsonable(taken[k].default)}


def _scheduler_options(group: Group) -> dict[str, Any]:
    """The name and arguments from which Coqui could build this schedule; its state then sets the rest."""
    scheduler, kind = group.scheduler, type(group.scheduler)
    is_known = kind in (NoamLR, StepwiseGradualLR) or getattr(torch.optim.lr_scheduler, kind.__name__, None) is kind
    if not is_known or group.is_plateau:  # Coqui gives a plateau schedule no loss
        return {}
    options = {}
    for name, parameter in list(inspect.signature(kind).parameters.items())[1:]:
        value = getattr(scheduler, name, None)
        value = jsonable(list(value.elements()) if isinstance(value, Counter) else value)
        if value is not None and not has_stand_in(value) and name not in ("last_epoch", "verbose"):
            options[name] = value
        elif parameter.default is parameter.empty:
            return {}
    return {"lr_scheduler": kind.__name__, "lr_scheduler_params": options}
