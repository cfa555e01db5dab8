"""Calls that may come from anywhere: a cell, a hook, the panel or another thread."""

from pathlib import Path
from typing import Any

from nbtrain._engine import building, calls, edits, evaluation, loop
from nbtrain._engine.run import Run
from nbtrain._engine.snapshots import Snapshot
from nbtrain._engine.state import capture_for_file
from nbtrain._errors import ConfigError
from nbtrain._results import Status
from nbtrain.data._sources import Source


def end(run: Run, status: Status, reason: str) -> None:
    """`pause` and `stop`. With nothing running there is nothing to end, and the next call is not affected."""
    if run.replaying:
        return
    if run.background is not None and run.call is None:
        run.background.end((status, reason))
    elif run.call is not None:
        run.request_end(status, reason)


def edit(run: Run, values: dict[str, Any]) -> None:
    values = edits.checked(run, values)
    if run.replaying or not values:  # a replay makes the recorded edits, those of hooks included
        return
    if run.at_boundary:
        with calls.looking(run):
            edits.apply_from_outside(run, values)
        run.view.changed(run)
    else:
        run.queued.append(("set", values))


def save(run: Run, path: Any) -> Path:
    if not run.at_boundary:
        return run.saver.request(run, path)
    try:
        with calls.looking(run):
            pass
    except ConfigError as error:  # a wrong assignment to the config is undone, and must not cost the save
        run.notice(str(error))
    with calls.looking(run):
        written = run.saver.request(run, path)
        edits.apply_queued(run)
    run.view.changed(run)
    return written


def evaluation_source(run: Run, data: Any, **options: Any) -> Source:
    if data is not None:
        return building.source_for(run, run.recipe.get_eval_dataloader(data), "data", once=True, **options)
    if run.valid is None:
        raise ConfigError("There is nothing to evaluate on. Pass data to this call, or eval_data to Trainer.")
    return run.valid


def evaluate(run: Run, data: Any) -> dict[str, float]:
    with calls.looking(run):
        return evaluation.evaluate(run, evaluation_source(run, data))


def predict(run: Run, data: Any) -> Any:
    with calls.looking(run):
        return evaluation.predict(run, building.source_for(run, data, "data", once=True, in_order=True))


def save_best(run: Run) -> Path | None:
    """Write the present model as the best one, if it is."""
    progress = run.progress
    if run.replaying:
        return None
    with calls.looking(run):
        if run.valid is not None:
            score = loop.target_of(run, evaluation.evaluate(run, run.valid))
            if score != progress.best and not loop.beats_best(run, score):
                return None
            progress.best, progress.best_step = score, progress.step
        elif progress.best_step != progress.step:
            return None
        if run.ranks.rank == 0:
            run.saver.best = Snapshot.of(run, capture_for_file(run))
            try:
                run.saver.flush_best(run)
            finally:
                if run.call is None:
                    run.saver.folder.release()
    return run.saver.best_path(run)
