"""`rewind` and `switch`: move along the run's lines, and keep the one that is left as a branch."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nbtrain._debug import replay
from nbtrain._debug.replay import Line
from nbtrain._engine import calls
from nbtrain._engine.progress import Call
from nbtrain._engine.run import Run
from nbtrain._engine.snapshots import Snapshot
from nbtrain._engine.state import capture_for_file
from nbtrain._errors import ConfigError, TrainingInterrupted
from nbtrain._history import History
from nbtrain._results import RunResult
from nbtrain._signals import signals


class Branch:
    """A future that the run has left. `trainer.switch(branch)` returns to its end.

    history: all that it recorded, from the run's first step.
    step: where it ends.
    left_for: the step that the run went to from here.
    """

    def __init__(self, run: Run, line: Line, tip: Snapshot, left_for: int) -> None:
        self.history: History = line.history
        self.step, self.left_for = tip.step, left_for
        self._line = line
        self._tip: Snapshot | None = tip
        self._file: Path | None = None  # holds the tip when memory cannot
        self._folder: Path | None = None  # where its later files were moved
        self._best, self._target = tip.state["run"]["progress"]["best"], run.target
        self._settings = run.settings()

    def __repr__(self) -> str:
        return f"Branch(step={self.step}, left_for={self.left_for})"


def rewind(run: Run, step: int) -> None:
    now = run.progress.step
    if step == now:
        return
    run.saver.flush_best(run)
    line = Line.of(run)
    starts = replay.starts(run, line, run.timeline.snapshots)
    usable = [start for start in starts if start.step <= step]
    if step > now or not usable:
        raise ConfigError(_out_of_reach(step, starts[0].step if starts else now, now))
    start = usable[-1].read()
    if [len(one["param_groups"]) for one in start.state["optimizers"]] != [
        len(g.optimizer.param_groups) for g in run.groups
    ]:
        raise ConfigError(
            f"Cannot rewind to step {step}: parameter groups were added to the optimizer after step {start.step}."
        )
    branch = _leave(run, line, step)
    goal = run.progress.goal, run.progress.goal_open
    with _replaying(run, branch, step):
        differs_at = replay.replay(run, line, start, step)
        if differs_at is not None:
            run.saver.best = None
            replay.put(run, line, start)
        elif _loses_best(run, branch):
            _regain_best(run, line, usable)
    step = branch.left_for = run.progress.step
    if goal[0] is not None:  # what the last fit was to reach lies ahead again
        run.progress.goal, run.progress.goal_open = goal[0], goal[1] or run.progress.done(goal[0][0]) < goal[0][1]
    run.history.events = [event for event in line.history.events if event.step <= step]
    run.timeline.start_over([snapshot for snapshot in run.timeline.snapshots if snapshot.step <= step])
    _arrive(run, branch, step)
    _finish(run, "rewind", branch)
    if differs_at is not None:
        run.notice(
            f"The replay did not reproduce the loss of step {differs_at}: the model or a setting was changed by hand, "
            f"or some kernel is not deterministic. The run is at step {step} instead, a true snapshot."
        )


def _out_of_reach(step: int, first: int, now: int) -> str:
    reach = f"The steps within reach are {first} to {now}." if first < now else f"Only step {now} is within reach."
    advice = " To reach further back in later runs, raise snapshot_budget_mb or save checkpoints more often."
    return f"Cannot rewind to step {step}. {reach}{advice * (step < now)}"


def _leave(run: Run, line: Line, step: int) -> Branch:
    """The present line as a branch. Its end is written to disk first if memory has no room for it."""
    run.saver.catch_up(run)
    tip = Snapshot.of(run)
    branch = Branch(run, line, tip, step)
    if run.timeline.reserved + tip.size > run.config.snapshot_budget_mb * 1e6 / 2:
        branch._file = run.saver.save_branch(run)
    return branch


@contextlib.contextmanager
def _replaying(run: Run, branch: Branch, step: int) -> Iterator[None]:
    """Whatever stops a replay, the run is back at the end of its line."""
    call, before = Call("replay", "steps", step), (run.status, run.last)
    with calls.working(run, call):
        run.replaying, run.status = True, "running"
        run.view.begin(run, call)
        try:
            yield
        except BaseException as error:
            run.saver.best = None
            replay.put(run, branch._line, branch._tip)  # type: ignore[arg-type]
            run.last = before[1]
            if isinstance(error, KeyboardInterrupt):
                signals.take()
                raise TrainingInterrupted(
                    f"The rewind was interrupted. The run is still at step {branch.step}."
                ) from None
            raise
        finally:
            run.replaying, run.ending, run.status = False, None, before[0]
            run.view.end(run, call, RunResult("paused"))


def _loses_best(run: Run, branch: Branch) -> bool:
    """Whether the best model of this step was replaced, on disk, by one from the future that is being left."""
    progress = run.progress
    was_replaced = run.config.save_checkpoints and progress.best_step >= 0 and branch._best != progress.best
    if not was_replaced:
        run.saver.best = None
    return was_replaced and run.ranks.gather(run.saver.best is None)[0]


def _regain_best(run: Run, line: Line, starts: list[replay.Start]) -> None:
    best_step, here, last = run.progress.best_step, Snapshot.of(run), run.last
    earlier = [start for start in starts if start.step <= best_step]
    if earlier:
        reproduced = replay.replay(run, line, earlier[-1].read(), best_step) is None
        run.saver.best = Snapshot.of(run, capture_for_file(run)) if reproduced and run.ranks.rank == 0 else None
        replay.put(run, line, here)
        run.last = last


def _arrive(run: Run, left: Branch, common: int) -> None:
    """Put the files of the line that was left aside, and keep it as a branch."""
    left._folder = run.saver.set_aside(run, common)
    if left._file:
        left._tip = None
    run.timeline.branches.append(left)
    run.timeline.reserved = sum(branch._tip.size for branch in run.timeline.branches if branch._tip)
    run.timeline.fit_budget(run)
    run.status, run.failure, run.error = "paused", None, None


def switch(run: Run, which: Any) -> None:
    branches = run.timeline.branches
    if isinstance(which, int) and -len(branches) <= which < len(branches):
        which = branches[which]
    if not any(which is branch for branch in branches):
        raise ConfigError(f"{which!r} is not one of trainer.branches, which are: {branches or 'none yet'}.")
    run.saver.flush_best(run)
    line, there = Line.of(run), which._line
    tip = which._tip or replay.read_snapshot(which._file)
    common = _common_steps(line, there, min(run.progress.step, which.step))
    shared = [
        s for s in run.timeline.snapshots if s.step <= common and line.inputs[: s.inputs] == there.inputs[: s.inputs]
    ]
    left = _leave(run, line, which.step)
    with _replaying(run, left, which.step):
        replay.put(run, there, tip)
        if _loses_best(run, left) and run.progress.best_step <= common:  # a later one is among the branch's own files
            _regain_best(run, there, replay.starts(run, there, shared))
    branches.remove(which)
    run.timeline.start_over(shared + ([tip] if which._tip else []))
    _arrive(run, left, common)
    if which._folder is not None:
        left._folder = run.saver.bring_back(run, which._folder, left._folder, common)
    _finish(run, "switch", left)
    if which._file is not None and run.ranks.rank == 0:
        which._file.unlink(missing_ok=True)


def _finish(run: Run, kind: str, left: Branch) -> None:
    run.event(kind, left=left.step)
    with calls.working(run, None):
        # With the newest files moved aside, a load after a restart would otherwise find an old step, or none.
        if run.ranks.gather(left._folder is not None)[0] and run.config.save_checkpoints:
            run.saver.save(run, automatic=True)
        run.saver.end(run)
    run.view.changed(run)


def _common_steps(one: Line, other: Line, most: int) -> int:
    """The last step up to which two lines are the same run."""
    ours, theirs = np.asarray(one.history["train/loss"]), np.asarray(other.history["train/loss"])
    shared = min(len(ours), len(theirs))
    differing = np.flatnonzero(ours[:shared] != theirs[:shared])
    steps = [most] + [one.history.steps("train/loss")[int(index)] - 1 for index in differing[:1]]
    # An edit shows in the weights one step before it shows in the loss.
    steps += [entry[0] for entry in one.inputs + other.inputs if (entry in one.inputs) != (entry in other.inputs)]
    return min(steps)
