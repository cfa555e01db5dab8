"""Find the run that `attach` is asked for."""

import contextlib
import os
from pathlib import Path

from nbtrain._channel.files import LIVE
from nbtrain._channel.watcher import Watcher
from nbtrain._errors import CheckpointError, ConfigError, shown
from nbtrain.io._finding import model_files
from nbtrain.io._ledger import MODEL_FILE, run_folder_of

_TOO_EARLY = "A fit can be attached to once it has run for a few seconds, unless save_checkpoints is off."


def run_to_attach(path: object) -> Watcher:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"attach needs the path of a run's folder; got {path!r}.")
    folder = Path(path).expanduser().absolute()
    try:
        if folder.is_file() and MODEL_FILE.fullmatch(folder.name):
            folder = run_folder_of(folder)
        children = list(folder.iterdir())
    except OSError as error:
        hint = f" {_TOO_EARLY}" if isinstance(error, FileNotFoundError) else ""
        raise CheckpointError(f"Cannot attach to {shown(folder)}: {error.strerror}.{hint}") from error
    if _is_a_run(folder):
        return Watcher(folder)
    runs = []
    for child in children:
        with contextlib.suppress(CheckpointError, OSError):
            runs += [Watcher(child)] if _is_a_run(child) else []
    if not runs and (folder / "config.json").is_file():  # its first checkpoint is being written
        return Watcher(folder)
    if not runs:
        raise CheckpointError(f"There is no run in {shown(folder)}. {_TOO_EARLY}")
    going_on = [run for run in runs if run.is_listening]
    chosen = max(going_on, key=_began_at) if going_on else max(runs, key=lambda run: run.sight.time)
    if len(runs) > 1:
        which = "the newest run that is going on" if going_on else f"the newest of {len(runs)} runs"
        print(f"Attached to {shown(chosen.folder)}, {which}.")
    return chosen


def _is_a_run(folder: Path) -> bool:
    return (folder / LIVE).is_dir() or bool(model_files(folder))


def _began_at(run: Watcher) -> float:
    return run.sight.time - (run.sight.readout.began or (0, 0.0))[1]
