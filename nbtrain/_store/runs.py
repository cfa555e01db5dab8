"""Find the run that a bare `load()` means."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection
from pathlib import Path

from nbtrain._errors import CheckpointError, some
from nbtrain._store.moves import ledger_of
from nbtrain.io._finding import open_checkpoint, runs_named
from nbtrain.io._format import Saved
from nbtrain.io._reading import DamagedFile

_INCIDENTAL = {"training_seed", "device", "display", "output_path"}


def newest_run(
    output_path: Path, name: str, fits: Callable[[Saved], bool], own_folders: Collection[Path]
) -> tuple[Saved, list[Path]]:
    """The newest checkpoint of the newest run of this name that fits; and the others that fit, with other settings."""
    folders = runs_named(output_path, name)
    fitting: list[tuple[Path, dict[str, object]]] = []
    # Run All after a restart trains a little, and may save, before it reaches the load() cell.
    for folder in sorted(folders, key=lambda folder: folder in own_folders):
        with contextlib.suppress(CheckpointError if fitting else DamagedFile):
            if fits(saved := open_checkpoint(folder, peek=True)):
                fitting.append((folder, _settings(saved)))
    for folder, settings in fitting:
        with contextlib.suppress(DamagedFile):
            saved = open_checkpoint(folder, mapped=True)
            if folder != folders[0] and folders[0] in own_folders:  # the next restart must also find this one newest
                with contextlib.suppress(CheckpointError):
                    dataclasses.replace(ledger_of(folder), chosen=time.time_ns()).write(folder)
            return saved, [other for other, theirs in fitting if _differ(settings, theirs)]
    found = f"; these do not fit the model, or are damaged: {some(f.name for f in folders)}" if folders else ""
    raise CheckpointError(
        f"There is no run named {name!r} under {output_path} to load{found}. Pass load() a file or a run folder."
    )


def _settings(saved: Saved) -> dict[str, object]:
    return (saved.own or {}).get("settings", {})


def _differ(one: dict[str, object], other: dict[str, object]) -> bool:
    return any(one[name] != other[name] for name in one.keys() & other.keys() - _INCIDENTAL)
