"""Continue a run from a file, all or nothing; or take only its weights or its best loss."""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain._config.values import jsonable
from nbtrain._engine import building, optimizer_state, settings
from nbtrain._engine.exporting import layout
from nbtrain._engine.progress import Progress
from nbtrain._engine.run import Run
from nbtrain._engine.snapshots import Snapshot
from nbtrain._engine.state import State, capture, restore, stateful_parts
from nbtrain._errors import CheckpointError, ConfigError, shown, some
from nbtrain._history import History
from nbtrain._nested import frozen
from nbtrain.io._classic import set_reduction_factor
from nbtrain.io._finding import MODEL_FILE, model_files, open_checkpoint, runs_named
from nbtrain.io._folder import RunFolder
from nbtrain.io._format import Saved, read_checkpoint
from nbtrain.io._reading import DamagedFile
from nbtrain.io._weights import match_weights, put_weights

PathLike = str | os.PathLike[str]


def load(run: Run, path: PathLike | None, *, same_folder: bool = False) -> Path:
    """`same_folder`: go on in the file's folder even if another trainer wrote it."""
    saved = _newest_run(run) if path is None else open_checkpoint(path)
    match_weights(run.model, saved.weights).require_all(saved.path)
    parts, config, state = dict(vars(run)), run.config.copy(), frozen(capture(run))
    applied = dict(run.applied)
    try:
        settings.forget_assignments(run)
        notes = _resume(run, saved, saved.own) if saved.own else _resume_foreign(run, saved, same_folder)
        history = History._from_state(saved.own["history"]) if saved.own else History()
        inputs = [tuple(entry) for entry in saved.own["inputs"]] if saved.own else []
    except BaseException as error:
        vars(run).update(parts, applied=applied)
        vars(run.config).update(vars(config))
        restore(run, state)
        if isinstance(error, CheckpointError) or not isinstance(error, Exception):
            raise
        cause = error if isinstance(error, ConfigError) else f"{type(error).__name__}: {error}"
        raise CheckpointError(f"Cannot resume from {saved.path}, and nothing was changed: {cause}") from error
    settings.note_applied(run, built=True)
    run.timeline.start_over([one for one in run.timeline.snapshots if _lies_on(run, one, history, inputs)])
    run.history._become(history)
    run.inputs, run.last, run.error, run.status = inputs, None, None, "ready"
    run.timeline.branches.clear()
    run.timeline.reserved = 0
    _choose_folder(run, saved, same_folder)
    run.event("load", path=shown(saved.path))
    run.notice(f"Loaded {shown(saved.path)}: step {run.progress.step}, {run.progress.epoch} epochs done.")
    for note in filter(None, notes):
        run.notice(note)
    return saved.path


def _lies_on(run: Run, snapshot: Snapshot, history: History, inputs: list[Any]) -> bool:
    """Whether a snapshot from before a load belongs to the loaded run too: both made the same step from it."""
    count = snapshot.lengths.get("train/loss", 0) + 1
    ours, theirs = (np.asarray(one["train/loss"])[:count] for one in (run.history, history))
    same_inputs = run.inputs[: snapshot.inputs] == inputs[: snapshot.inputs]
    return len(ours) == count and np.array_equal(ours, theirs) and same_inputs


def state_in(saved: Saved) -> State:
    """The state in a file of ours."""
    contents = saved.contents
    common = {"r": contents.get("r"), "scaler": contents.get("scaler")}
    return {"model": saved.weights, "optimizers": saved.states("optimizer"), **common, "run": saved.own}


def _newest_run(run: Run) -> Saved:
    output_path = Path(run.config.output_path).expanduser().absolute()
    folders = runs_named(output_path, run.config.run_name)
    # Run All after a restart trains a little, and may save, before it reaches the load() cell.
    for folder in sorted(folders, key=lambda folder: folder in run.saver.created):
        with contextlib.suppress(DamagedFile):
            if not match_weights(run.model, open_checkpoint(folder, peek=True).weights).problems:
                saved = open_checkpoint(folder)
                if folder != folders[0] and folders[0] in run.saver.created:
                    with contextlib.suppress(OSError):
                        os.utime(folder / "config.json")  # so that the next restart also finds this one newest
                return saved
    found = f"; these do not fit the model, or are damaged: {some(f.name for f in folders)}" if folders else ""
    raise CheckpointError(
        f"There is no run named {run.config.run_name!r} under {output_path} to load{found}. "
        "Pass load() a file or a run folder."
    )


def _resume(run: Run, saved: Saved, own: Mapping[str, Any]) -> list[str]:
    config, theirs = run.config, own["settings"]
    ours = config.serialize()
    differing = {name for name in config._names() if name in theirs and theirs[name] != ours[name]}
    adopted = differing & settings.adoptable(theirs, run.given, run.in_code, saved.path)
    config._absorb({k: v for k, v in theirs.items() if k in adopted or k not in ours}, saved.path, check_spelling=False)
    settings.rebuild(run, adopted)
    overruled = sorted((differing & run.in_code) - settings.LOCAL)
    listed = ", ".join(f"{name}={jsonable(getattr(config, name))!r} (saved: {theirs[name]!r})" for name in overruled)
    notes = [f"Settings given here win over the saved ones: {listed}."] if overruled else []

    state = state_in(saved)
    state["run"] = {**own, "trainable": {**run.modes.changed_flags(), **own["trainable"]}}
    if len(own["groups"]) != len(run.groups):
        raise CheckpointError(
            f"{saved.path} has {len(own['groups'])} optimizers and this trainer {len(run.groups)}. Build it with the "
            "same recipe, or take only the weights with restore_model()."
        )
    optimizer_state.resume(run, state, overruled, notes)
    if [run.target, run.sign] != list(own["target"]):
        run.progress.forget_best()
    if "epochs" in overruled:
        run.progress.goal_open = False
    if missing := [name for name in own["parts"] if name not in stateful_parts(run)]:
        notes.append(f"The saved state of {some(missing)} is unused, since this trainer has no such part.")
    now, then = layout(run), own["layout"]
    notes.append(building.reposition(run))
    if now["ranks"] != then["ranks"]:
        notes.append(
            f"The run was saved with {then['ranks']} ranks and goes on with {now['ranks']}. No sample is repeated or "
            "missed, but the samples in a step, the steps in an epoch and random draws differ, so it is not exact."
        )
    if now["columns"] and then.get("columns", now["columns"]) not in (now["columns"], {}):
        notes.append(
            "The run was trained on frames with other columns, or with these in another order, so its weights do not "
            f"fit this data. Give the frames the columns {next(iter(then['columns'].values()))}, in that order."
        )
    if None not in (now["samples"], then["samples"]) and now["samples"] != then["samples"]:
        notes.append(f"The training data had {then['samples']} samples and has {now['samples']}: the order differs.")
    return notes


def _resume_foreign(run: Run, saved: Saved, same_folder: bool) -> list[str]:
    put_weights(run.model, match_weights(run.model, saved.weights), saved.path)
    set_reduction_factor(run.model, saved.contents.get("r"))
    run.progress = Progress(step=saved.step, epoch=saved.epoch)
    if run.train is not None:
        run.train.restore(saved.epoch, 0, [[], []])
    notes = [
        "Another trainer wrote this file, so the position inside the epoch is unknown: it starts from its first batch."
    ]
    optimizer_state.resume_foreign(run, saved, notes)
    if run.precision.scaler is not None and isinstance(saved.contents.get("scaler"), dict) and saved.contents["scaler"]:
        run.precision.scaler.load_state_dict(saved.contents["scaler"])
    bests = [path for path in model_files(saved.path.parent) if path.name.startswith("best_model")]
    losses = [saved.loss] if saved.path.name.startswith("best_model") else []
    for path in bests if same_folder else ():  # the folder's best model must not be replaced by a worse one
        with contextlib.suppress(CheckpointError):
            best = read_checkpoint(path, peek=True)
            losses += [best.loss] if best.step <= saved.step else []
    if run.sign > 0:
        run.progress.best = min((loss for loss in losses if loss is not None), default=None)
    return notes


def _choose_folder(run: Run, saved: Saved, same_folder: bool) -> None:
    folder = saved.path.parent
    is_run_folder = MODEL_FILE.fullmatch(saved.path.name) and (folder / "config.json").is_file()
    run.saver.best, run.saver.newest = None, saved.path
    if not (same_folder or (saved.own and is_run_folder)):
        run.saver.plan(run)
        return
    rotating = saved.own.get("rotating", []) if saved.own else []
    run.saver.use(RunFolder(folder, is_new=False), [name for name in rotating if (folder / name).is_file()], saved.step)
    if saved.own and run.progress.best is None and saved.own["progress"]["best"] is not None:
        run.saver.retired = saved.own["target"][0]
    elif not saved.own and run.sign < 0:
        run.saver.retired = "loss"
    if not saved.own and saved.path.suffix == ".pth" and "checkpoint_suffix" not in run.in_code:
        run.config.checkpoint_suffix = run.applied["checkpoint_suffix"] = ".pth"


def restore_model(run: Run, path: PathLike, *, strict: bool) -> Path:
    saved = open_checkpoint(path)
    match = match_weights(run.model, saved.weights)
    if strict or not match.fitting:
        match.require_all(saved.path)
    put_weights(run.model, match, saved.path)
    set_reduction_factor(run.model, saved.contents.get("r"))
    left_out = f" {match.problems}" if match.problems else ""
    run.notice(f"Restored {len(match.fitting)} tensors from {shown(saved.path)}.{left_out}")
    return saved.path


def take_best_loss(run: Run, path: PathLike) -> None:
    folder = Path(path).expanduser()
    bests = sorted(file for file in model_files(folder) if file.name.startswith("best_model."))
    saved = open_checkpoint(bests[0] if bests else path, peek=True)
    loss = saved.own["progress"]["best"] if saved.own else saved.loss
    if loss is None:
        raise CheckpointError(f"best_path is {saved.path}, which holds no loss. Point it at a best model.")
    run.progress.best, run.progress.best_step = loss, -1
