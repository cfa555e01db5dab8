"""Settle the config from its several origins, and carry later changes of it into the run."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import coqpit

from nbtrain._compat import coqui
from nbtrain._config import TrainerConfig, TrainingArgs
from nbtrain._config.files import read_json
from nbtrain._config.values import has_stand_in
from nbtrain._engine import building, edits
from nbtrain._engine.run import Given, Run
from nbtrain._errors import ConfigError, unknown
from nbtrain._nested import sketch

LOCAL = {"device", "display", "output_path"}  # they belong to this machine, so saved values are not taken
OF_DATA = {"batch_size", "eval_batch_size", "shuffle", "drop_last", "check_finite_data", "training_seed"}
OF_OPTIMIZER = {"optimizer", "optimizer_params", "lr", "weight_decay"}
OF_SCHEDULE = {"lr_scheduler", "lr_scheduler_params", "scheduler_after_epoch"}
OF_RECIPE = {"recipe", "recipe_params"}
_FIXED = (OF_OPTIMIZER | OF_SCHEDULE | OF_RECIPE | {"device", "training_seed"}) - {"lr", "weight_decay"}


def settle(config: Any, args: TrainingArgs, given: Given, keywords: dict[str, Any]) -> tuple[TrainerConfig, set[str]]:
    """The run's own config, and the names of the settings that were asked for rather than defaults.

    Later origins win: the continued folder's config.json, `config_path`, `config`, keywords.
    """
    if isinstance(config, coqpit.Coqpit) and not isinstance(config, TrainerConfig):
        config = coqui.as_settings(config)
    elif isinstance(config, Mapping | None) and not isinstance(config, TrainerConfig):
        config = TrainerConfig().deserialize({k: v for k, v in (config or {}).items() if not str(k).startswith("_")})
    elif not isinstance(config, TrainerConfig):
        raise ConfigError(f"config is {sketch(config)}; expected a TrainerConfig. For a file, use config_path.")
    for name in keywords.keys() - {*config._names(), *config._extra}:
        raise unknown("setting", name, [*config._names(), *vars(given), "metrics", "callbacks", "knobs"])
    keywords = dict(keywords)
    for argument, name in (("optimizer", "optimizer"), ("scheduler", "lr_scheduler"), ("recipe", "recipe")):
        value = getattr(given, argument)
        if isinstance(value, str) or (
            isinstance(value, list | tuple) and all(isinstance(v, str | None) for v in value)
        ):
            keywords[name] = value
            setattr(given, argument, None)
    if keywords.get("precision"):
        keywords.setdefault("mixed_precision", True)
    asked = config._with(keywords)
    result, in_code = asked.copy(), {*asked._given, *asked._extra}
    if args.continue_path:
        folder = Path(args.continue_path).expanduser()
        if (file := (folder if folder.is_dir() else folder.parent) / "config.json").is_file():
            saved = result._translate(read_json(file))
            names = adoptable(saved, given, in_code, file)
            result._absorb({k: v for k, v in saved.items() if k in names or not result.has(k)}, file)
    if args.config_path:
        values = result._translate(read_json(args.config_path))
        result._absorb({key: value for key, value in values.items() if key not in in_code}, args.config_path)
    return result, set(result._given)


def adoptable(saved: Mapping[str, Any], given: Given, in_code: set[str], source: Path) -> set[str]:
    """The saved settings that a run may take over: those for which the code has said nothing."""
    names = {name for name, value in saved.items() if not has_stand_in(value)} - in_code - LOCAL
    for argument, name, options in (
        (given.optimizer, "optimizer", "optimizer_params"),
        (given.scheduler, "lr_scheduler", "lr_scheduler_params"),
        (given.recipe, "recipe", "recipe_params"),
    ):
        if argument is not None:
            names -= {name, options}
        elif name in names and ":" in str(saved[name]):
            raise ConfigError(
                f"{source} names the {name} {saved[name]!r}, and nbtrain imports nothing on a file's word. "
                f"If you trust it, pass {name}={saved[name]!r} to Trainer."
            )
    return names


def note_applied(run: Run, *, built: bool = False) -> None:
    """`built`: the optimizers were built from these values too."""
    values = vars(run.config)
    run.applied = {name: copy.copy(values[name]) for name in TrainerConfig._names()}
    if built:
        run.built_with = {name: run.applied[name] for name in edits.OF_OPTIMIZERS}


def forget_assignments(run: Run) -> None:
    """Assigning `config.lr` and the like is a recorded `set`, which a load or a rewind restores or undoes itself."""
    for values in (vars(run.config), run.applied):
        values.update(copy.deepcopy(run.built_with))


def rebuild(run: Run, changed: Iterable[str]) -> None:
    """Build again the parts that depend on these settings."""
    names = set(changed)
    run.seed = run.config.training_seed or 0
    if names & OF_RECIPE:
        building.build_recipe(run)
    if names & (OF_DATA | OF_RECIPE):
        building.build_data(run)
    run.recipe._steps_per_epoch = run.steps_per_epoch
    if names & {"mixed_precision", "precision"}:
        run.precision = building.precision_for(run)
    building.build_target(run)
    if names & (OF_OPTIMIZER | OF_SCHEDULE | OF_RECIPE):
        building.build_groups(run)
    if "grad_clip" in names:
        building.build_clipping(run)
    building.check_update(run)


def follow_config(run: Run) -> None:
    """Before a call: act on what the user has assigned to `trainer.config` since the last."""
    config, applied = run.config, run.applied
    values = vars(config)
    changed = {name for name, value in applied.items() if values[name] != value}
    if not changed:
        return
    before = dict(vars(run))
    try:
        config._check()
        if fixed := sorted(changed & _FIXED):
            raise ConfigError(f"{fixed[0]} cannot change once a trainer is built. Build a new one, and load() there.")
        live = edits.checked(run, {name: getattr(config, name) for name in edits.OF_OPTIMIZERS if name in changed})
        rebuild(run, changed - set(live))
    except BaseException as error:
        vars(config).update({name: applied[name] for name in changed})
        vars(run).update(before)
        if isinstance(error, ConfigError):
            raise ConfigError(f"{error} trainer.config is as it was before.") from None
        raise
    run.in_code |= changed - set(live)
    note_applied(run)
    if live:
        edits.apply_from_outside(run, live)
    if (run.target, run.sign) != (before["target"], before["sign"]):
        run.progress.forget_best()
        run.saver.retired = before["target"]
    if changed & {"output_path", "run_name"}:
        run.saver.plan(run)
