"""Drive the loop for one call, and end that call as its trigger demands."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

import torch

from nbtrain._engine import building, commands, edits, loop, settings
from nbtrain._engine.explaining import release_last_failure
from nbtrain._engine.progress import Call
from nbtrain._engine.run import Run
from nbtrain._engine.saving import save_or_say
from nbtrain._errors import CheckpointError, ConfigError, NbtrainError, TrainingInterrupted, shown
from nbtrain._results import RunResult, Status
from nbtrain._seeding import KeptRandomState
from nbtrain._signals import signals

Ending = tuple[Status, str]


def take_over(run: Run, name: str) -> None:
    """Before a call that moves the run: end any background run, and act on changes to the config."""
    if not run.at_boundary:
        raise NbtrainError(f"{name}() cannot be called while a step is under way. From a hook, call pause() first.")
    if run.background is not None:
        run.background.end(("paused", f"{name}() took over"))
    if name != "step" and run.call is None:
        run.saver.settle(run)
    follow(run)


def follow(run: Run) -> None:
    if run.at_boundary:
        run.recipe._bind(run.trainer, run.config, run.model)  # a recipe may serve several trainers
        settings.follow_config(run)
        if note := building.reposition(run):
            run.notice(note)


@contextlib.contextmanager
def working(run: Run, call: Call | None) -> Iterator[None]:
    """The surroundings of all work on a run: signals deferred, and the notebook's random state kept."""
    outer = run.call, run.thread
    with signals, KeptRandomState(run.accelerators):
        run.call, run.thread = call or run.call, threading.get_ident()
        try:
            yield
        finally:
            run.call, run.thread = outer


@contextlib.contextmanager
def looking(run: Run) -> Iterator[None]:
    """For a call that saves nothing, such as `eval`: an interrupt is raised as an ordinary one."""
    if run.thread not in (None, threading.get_ident()):
        raise NbtrainError("This trainer is training on another thread. Call pause() first.")
    is_outermost = run.thread is None
    with working(run, None):
        try:
            follow(run)
            yield
            if is_outermost and signals.count:
                raise KeyboardInterrupt
        finally:
            if is_outermost and signals.take():
                signals.pass_on_termination(by_default=True)


def get_ready(run: Run) -> None:
    """At the start of a call, and of each slice of a background run."""
    release_last_failure()
    building.refresh(run)
    loop.training_modes(run)
    run.saver.rested()


def begin(run: Run, call: Call) -> None:
    if run.train is None or not run.groups:
        lacking = "training data. Pass train_data to Trainer" if run.train is None else "parameters to train"
        raise ConfigError(f"This trainer has no {lacking}.")
    run.saver.begin(run, claim=call.kind != "step")
    run.ending, run.error, run.failure, run.status = None, None, None, "running"
    get_ready(run)
    run.view.begin(run, call)


def work(run: Run, call: Call, deadline: float = math.inf) -> Ending | None:
    """Train until the call has an ending, or until the deadline."""
    view, alone = run.view, run.ranks.size == 1
    with torch.enable_grad():
        while True:
            try:
                now = time.monotonic()
                if now >= view.due:
                    view.poll(run, call)
                if signals.count:
                    run.request_end("interrupted", "SIGTERM" if signals.terminated else "")
                orders = run.commands if alone else commands.agree(run)
                if run.queued:
                    edits.apply_queued(run)
                progress, ending = run.progress, run.ending  # a click may have rewound the run
                if ending is not None and ending[0] == "interrupted":
                    return ending
                if loop.settled(run):
                    if call.reached(progress) and (ending is None or (ending[0], call.kind) == ("paused", "fit")):
                        return "finished", ""
                    if ending is not None:
                        return ending
                    if (orders or call.held) and commands.obey(run, call, orders):
                        continue
                if now >= deadline and loop.settled(run):
                    return None
                loop.advance(run, inspect=call.kind == "step" and progress.step + 1 == call.until)
            except KeyboardInterrupt:
                run.request_end("interrupted")


def conclude(run: Run, call: Call, ending: Ending, *, moved: bool = True) -> RunResult:
    """Save as the ending demands, and tell the display."""
    (status, reason), progress = ending, run.progress
    if status == "interrupted":
        return _interrupted(run, call, reason)
    was_open = progress.goal_open
    if status == "finished" and progress.goal is not None and progress.done(progress.goal[0]) >= progress.goal[1]:
        progress.goal_open = False
    if status != "finished":
        run.event("pause" if status == "paused" else "stop", reason=reason)
    if run.config.save_checkpoints and (status == "stopped" or (status == "finished" and call.kind == "fit" and moved)):
        run.saver.save(run, automatic=True)
        edits.apply_queued(run)
    result = _wind_up(run, call, status, reason)
    if status != "finished" and run.trainer() is not None:  # a dropped trainer has no output of its own left
        saved = f" Saved {shown(result.checkpoint)}" if status == "stopped" and result.checkpoint else ""
        run.notice(f"{status.capitalize()} at step {progress.step}{f': {reason}' if reason else ''}.{saved}")
    if run.ranks.any(signals.count > 0):  # an interrupt during the last save must still cancel the queued cells
        progress.goal_open = was_open
        return _interrupted(run, call, "SIGTERM" if signals.terminated else "")
    return result


def _interrupted(run: Run, call: Call, reason: str) -> RunResult:
    terminated = signals.take()
    run.event("interrupt")
    checkpoint, outcome = None, "Not saved, since save_on_interrupt is off."
    try:
        with contextlib.suppress(KeyboardInterrupt):
            run.fire("on_keyboard_interrupt")
    finally:
        run.queued = [
            entry for entry in run.queued if entry[0] != "save" or entry[1][0] or not run.config.save_on_interrupt
        ]
        edits.apply_queued(run)
        if run.config.save_on_interrupt:
            with contextlib.suppress(KeyboardInterrupt):  # from an on_checkpoint hook
                checkpoint, outcome = save_or_say(run)
    message = f"Interrupted at step {run.progress.step}{f' by {reason}' if reason else ''}. {outcome}"
    with contextlib.suppress(CheckpointError):  # the message says that the folder cannot be written
        run.saver.flush_best(run)
    result = _wind_up(run, call, "interrupted", reason or "interrupted", flush=False)
    terminated = signals.take() or terminated
    raises = not call.background and (run.config.raise_on_interrupt or reason == "SIGTERM")
    if not raises:
        run.notice(message)
    if terminated:
        signals.pass_on_termination(by_default=call.background)
    if raises:
        raise TrainingInterrupted(message, checkpoint or result.checkpoint)
    return result


def _wind_up(run: Run, call: Call, status: Status, reason: str, *, flush: bool = True) -> RunResult:
    if flush:
        (run.saver.put_off if call.is_single else run.saver.flush_best)(run)
    run.saver.folder.release()
    run.status, run.ending = "ready" if (status, call.kind) == ("finished", "step") else status, None
    checkpoint = run.ranks.gather(call.checkpoint)[0]  # also keeps other ranks from reading the file too early
    result = RunResult(status, reason, dict(run.progress.metrics), checkpoint)
    run.view.end(run, call, result)
    return result


def fail(run: Run, call: Call, error: BaseException) -> None:
    """The call ends with an error. The run is at a step boundary, and can go on."""
    run.status, run.ending = "failed", None
    run.failure = type(error)
    with contextlib.suppress(CheckpointError):
        run.saver.end(run)
    run.view.end(run, call, None)


def blocking(run: Run, call: Call) -> RunResult:
    """`step`, `run_epoch` and `fit`."""
    with working(run, call):
        try:
            begin(run, call)
            moves = run.progress.moves
            ending = work(run, call) or ("finished", "")
            return conclude(run, call, ending, moved=run.progress.moves != moves)
        except TrainingInterrupted:
            raise
        except BaseException as error:
            fail(run, call, error)
            raise
