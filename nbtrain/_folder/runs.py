"""Find the run that a bare `load()` means."""

import contextlib
import warnings
from dataclasses import dataclass
from pathlib import Path

from nbtrain._config import TrainerConfig
from nbtrain._config.files import read_json
from nbtrain._errors import CheckpointError, ConfigError, shown, some
from nbtrain._folder.origin import cards
from nbtrain._folder.origin.identity import OTHER_DATA, Identity
from nbtrain.io._finding import begun_at, open_checkpoint, runs_named
from nbtrain.io._ledger import read_ledger


@dataclass
class _Run:
    folder: Path
    time: int  # when it was last written or chosen, by what its files say
    difference: str = ""  # why it is not the trainer's own
    likeness: tuple[bool, bool] = (True, True)
    step: int = 0
    damage: CheckpointError | None = None
    is_by_card: bool = False


@dataclass(frozen=True)
class Choice:
    folder: Path | None
    note: str = ""


def own_run(
    output_path: Path, name: str, identity: Identity, begun: dict[Path, int], *, missing_ok: bool = False
) -> Choice:
    """Of the trainer's own runs, the newest among those whose settings match the code.

    `begun` has the present run with its length, if the trainer has started it. After a restart, Run All may train a
    little before it reaches the `load()` cell. So that run gives way to any that is longer.
    """
    with identity.comparing_many() as reads_cards:
        runs = [_looked_at(folder, identity, reads_cards=reads_cards) for folder in runs_named(output_path, name)]
        runs.sort(key=_rank, reverse=True)
        # Only the file itself tells whether it is whole and fits, so the run that comes first is opened.
        while (first := next((run for run in runs if not run.difference), None)) and first.is_by_card:
            runs[runs.index(first)] = _looked_at(first.folder, identity, reads_cards=False)
            runs.sort(key=_rank, reverse=True)
    own = [run for run in runs if not run.difference]
    if present := next((run for run in own if run.folder in begun), None):
        length = max(present.step, begun[present.folder])
        own = [*(run for run in own if run is not present and (run.step > length or run.damage)), present]
    if not own:
        return _without_a_run(runs, output_path, name, missing_ok)
    # Nothing tells when a damaged run was last written, so one that was begun later counts as the newer.
    chosen = next((run for run in own if run.damage and begun_at(run.folder) > begun_at(own[0].folder)), own[0])
    if chosen.damage is not None:
        other = next((f" The run before it is {shown(run.folder)}." for run in own if not run.damage), "")
        raise type(chosen.damage)(f"{chosen.damage} Restore that folder, or move it out of {output_path}.{other}")
    for run in (run for run in own if run.damage):
        warnings.warn(f"Passing over an older run that is damaged: {run.damage}", stacklevel=2)
    others = [r.folder for r in own[1:] if r is not present and r.likeness != chosen.likeness and r.time > chosen.time]
    others += [run.folder for run in own[1:] if run is not present and not chosen.likeness[1]]
    listed = some(dict.fromkeys(folder.name for folder in others), 3)
    return Choice(
        chosen.folder, listed and f"Runs with other settings fit too: {listed}. For one, pass load() its folder."
    )


def _rank(run: _Run) -> tuple[object, ...]:
    """Of a run and its copy, as in `<folder>_backup`, the run has the shorter name."""
    return run.likeness, run.time, -len(run.folder.name), run.folder.name


def _looked_at(folder: Path, identity: Identity, *, reads_cards: bool) -> _Run:
    run = _Run(folder, begun_at(folder))
    with contextlib.suppress(CheckpointError):  # it is raised if this run is loaded
        run.time = max(run.time, ledger.chosen if (ledger := read_ledger(folder)) else 0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a damaged file is named if this run is loaded
            card = cards.newest_in(folder) if reads_cards else None
            saved, run.is_by_card = card or open_checkpoint(folder, peek=True), card is not None
        written = (saved.own or {}).get("written")
        run.time, run.step = max(run.time, written if isinstance(written, int) else 0), saved.step
    except CheckpointError as error:  # the run may be the trainer's own, unless its config.json shows otherwise
        run.damage = error
        with contextlib.suppress(ConfigError):
            run.difference = identity.other_hparams(TrainerConfig()._translate(read_json(folder / "config.json")))
        return run
    run.difference, run.likeness = identity.difference(saved), identity.likeness(saved)
    return run


def _without_a_run(near: list[_Run], output_path: Path, name: str, missing_ok: bool) -> Choice:
    if not missing_ok:
        listed = "".join(f"\n  {shown(run.folder)} has {run.difference}" for run in near[:10])
        others = f" None of those with that name is this trainer's own:{listed}\n" if near else " "
        raise CheckpointError(
            f"There is no run named {name!r} under {output_path} to load.{others}Pass load() a file or a run folder, "
            "or missing_ok=True to start afresh."
        )
    nearest = next((shown(run.folder) for run in near if run.difference == OTHER_DATA), "")
    return Choice(None, nearest and f"This is a new run, since {nearest} has {OTHER_DATA}.")
