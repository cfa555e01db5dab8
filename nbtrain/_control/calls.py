"""How a training call begins, and how it ends as its trigger demands."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from nbtrain._build import cadence
from nbtrain._control import out_of_memory
from nbtrain._control.goals import refuse_epochs_without_data
from nbtrain._control.requests import Requests
from nbtrain._driving.activity import Call
from nbtrain._driving.commands import CatchUp, End, Rewind, Save
from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, ConfigError, NonFiniteError, TrainingInterrupted, shown
from nbtrain._folder.saving import Saving
from nbtrain._results import RunResult, Status, scores
from nbtrain._signals import signals
from nbtrain._step.explaining import is_out_of_memory, release_last_failure
from nbtrain._timeline.timeline import Timeline


@dataclass(eq=False)
class Calls:
    engine: Engine
    saving: Saving
    timeline: Timeline
    requests: Requests
    trace_back: Callable[[NonFiniteError], None] = lambda error: None  # the debugger's, which is a layer above

    def begin(self, call: Call) -> None:
        parts, progress = self.engine.parts, self.engine.loop.progress
        if parts.data.train is None or not parts.groups:
            lacking = "parameters to train" if parts.data.train else "training data. Pass train_data to Trainer"
            without = "" if parts.data.train else ", or max_steps with a recipe that needs none"
            raise ConfigError(f"This trainer has no {lacking}{without}.")
        if not call.is_reached(progress):
            cadence.settle(parts, None)
        if call.kind == "epoch":
            refuse_epochs_without_data(parts)
        self.engine.loop.passed_over = 0
        with self.engine.ranks.together():
            self.saving.begin(claims=call.kind != "step")
        self.engine.activity.open(call, progress)
        display = "none" if call.is_reached(progress) else self.engine.display
        self.engine.views.tell(lambda view: view.begin(call.kind, display, is_background=call.is_background))

    def get_ready(self) -> None:
        """Prepare to train. This runs at the start of a call, and of each slice of a background run."""
        release_last_failure()
        self.engine.loop.enter_training_mode()
        self.engine.loop.restart_clock()

    def conclude(self, call: Call, ending: End) -> RunResult:
        """Save as the ending demands, and tell the view."""
        status, reason, loop, progress = ending.status, ending.reason, self.engine.loop, self.engine.loop.progress
        if status == "interrupted":
            return self._interrupted(call, reason)
        goal, was_open, has_moved = progress.goal, progress.goal_open, progress.moves != call.first_moves
        if status == "finished" and goal is not None and progress.done(goal[0]) >= goal[1]:
            loop.set_goal(goal, is_open=False)
        if status != "finished":
            loop.journal.event(progress.step, "pause" if status == "paused" else "stop", reason=reason)
        step = progress.step
        self.saving.gather_attributes()  # rank 0 may save by itself after the call
        if status == "stopped" or (status == "finished" and call.kind == "fit" and has_moved):
            if self.engine.parts.settings.save_checkpoints:
                self.saving.save(Save(keep=False))
            try:
                self._rewind_as_asked(call)
            except TrainingInterrupted:
                return self._interrupted(call, "")
            if call.kind == "fit":
                self.saving.best.write_together()
                loop.fire("on_fit_end")
            self.requests.serve()
        if call.is_single:
            with self.engine.ranks.together():
                self.saving.best.write_later(self.engine.views.own.after_cell)
        else:
            self.saving.best.write_together()
        result = self._close(call, status, reason)
        if passed := loop.passed_over:
            batches = f"{passed:,} batches were" if passed > 1 else "1 batch was"
            text = f"{batches} passed over, since the data or the recipe gave None."
            self.engine.notices.once(text, "passed over") if call.kind == "step" else self.engine.notices.say(text)
        if (
            status != "finished" and self.engine.dispatcher.trainer() is not None
        ):  # a dropped one has no output of its own
            saved = f" Saved {shown(result.checkpoint)}" if status == "stopped" and result.checkpoint else ""
            back = f" Rewound to step {loop.progress.step}." if loop.progress.step != step else ""
            self.engine.notices.say(
                f"{status.capitalize()} at step {step}{f': {reason}' if reason else ''}.{back}{saved}"
            )
        # An interrupt during the last save must still cancel the queued cells.
        ranks = self.engine.ranks
        if ranks.any(signals.count > 0):
            loop.set_goal(goal, is_open=was_open)
            return self._interrupted(call, "SIGTERM" if ranks.any(signals.terminated) else "")
        return result

    def _rewind_as_asked(self, call: Call) -> None:
        """A hook may ask for a rewind after a stop. The run has been saved by now."""
        for request in self.engine.inbox.take_requests(Rewind)[-1:]:
            try:
                self.timeline.rewinder.rewind(request.command.target)
            except ConfigError as error:
                self.engine.notices.say(str(error))
            call.checkpoint = call.checkpoint and self.saving.files.newest

    def _interrupted(self, call: Call, reason: str) -> RunResult:
        parts, step, terminated = self.engine.parts, self.engine.loop.progress.step, signals.take()
        call.request_end(End("interrupted", reason))
        self.engine.journal.event(step, "interrupt")
        checkpoint, outcome = None, "Not saved, since save_on_interrupt is off."
        try:
            with contextlib.suppress(KeyboardInterrupt):
                self.engine.dispatcher.fire(parts.listeners["on_keyboard_interrupt"])
        finally:
            try:
                with contextlib.suppress(CheckpointError, KeyboardInterrupt):  # the save below tells of the disk
                    self.requests.serve()
            finally:
                if parts.settings.save_on_interrupt:
                    with contextlib.suppress(KeyboardInterrupt):  # from an on_checkpoint hook
                        checkpoint, outcome = self.saving.save_for_interrupt()
        with contextlib.suppress(CheckpointError):
            self.saving.best.write()
        message = f"Interrupted at step {step}{f' by {reason}' if reason else ''}. {outcome}"
        result = self._close(call, "interrupted", reason or "interrupted")
        terminated = signals.take() or terminated
        raises = not call.is_background and (parts.settings.raise_on_interrupt or reason == "SIGTERM")
        if not raises:
            self.engine.notices.say(message)
        if terminated:
            signals.pass_on_termination(by_default=call.is_background)
        if raises:
            raise TrainingInterrupted(message, checkpoint or result.checkpoint)
        return result

    def _close(self, call: Call, status: Status, reason: str) -> RunResult:
        progress, summary = self.engine.loop.progress, ""
        self.saving.files.release()
        # This also keeps other ranks from reading the file too early.
        checkpoint = self.engine.ranks.gather(call.checkpoint)[0]
        result = RunResult(status, reason, dict(progress.metrics), checkpoint)
        if (status, call.kind) == ("finished", "fit") and progress.moves != call.first_moves:
            numbers = f": {scores(result.metrics)}" if result.metrics else ""
            saved = f" Saved {shown(checkpoint)}" if checkpoint else ""
            summary = f"Finished at step {progress.step}, epoch {progress.epoch}{numbers}.{saved}"
        self._tell(call, "ready" if (status, call.kind) == ("finished", "step") else status, result, summary)
        return result

    def fail(self, call: Call, error: BaseException) -> None:
        """The call ends with an error. The run is at a step boundary, and can go on."""
        call.has_failed = True
        try:
            if call.is_open and is_out_of_memory(error):
                out_of_memory.recover(self.engine, self.timeline, error)
            with contextlib.suppress(Exception):  # a hook has failed after the others had asked
                self.requests.serve()
            if call.is_open and not isinstance(error, CheckpointError):
                self._save_last_whole_step(error)
            if isinstance(error, NonFiniteError):
                self.trace_back(error)
        finally:
            self._tell(call, "failed", None, "", error)
            self.saving.end_quietly()

    def _save_last_whole_step(self, error: BaseException) -> None:
        """A failure within an optimizer or a schedule leaves a step half made. Then the one before is made again."""
        parts, whole_until = self.engine.parts, self.engine.loop.whole_until
        ranks, step = parts.hardware.ranks, self.engine.loop.progress.step if whole_until is None else whole_until
        is_needed = self.saving.files.is_writer or parts.hardware.lockstep is not None
        if not (is_needed and parts.settings.save_checkpoints and self.saving.is_unsaved(step)):
            return
        if whole_until is not None and ranks.size > 1:  # a replay needs every rank
            return
        try:
            if whole_until is not None:  # else the save writes it, once the other ranks have given their shards
                self.saving.best.write()
            with contextlib.nullcontext() if whole_until is None else self.timeline.visits.before(step + 1):
                path = self.saving.save_after_failure(error)
        except Exception as failure:
            is_apart = parts.hardware.lockstep is not None and isinstance(failure, ConfigError)
            cause = "that takes every rank's shards, and not all ranks have stopped." if is_apart else failure
            self.engine.notices.say(f"Step {step} could not be saved: {cause}")
            return
        self.engine.notices.say(f"The run is saved at step {step}, in {shown(path)}.")
        with contextlib.suppress(Exception):  # the first error is the one to raise
            self.saving.announce(path)

    def _tell(
        self, call: Call, status: str, result: RunResult | None, summary: str, error: BaseException | None = None
    ) -> None:
        if self.engine.inbox:
            self.engine.inbox.collect_own()
            self.engine.inbox.take_requests(End | Rewind | CatchUp)  # they were meant for this call
        was_open = call.is_open
        self.engine.activity.close(call, status, result.reason if result else "", error)
        if was_open:
            self.engine.views.tell(lambda view: view.end(call.kind, result, summary, is_background=call.is_background))
        else:
            self.engine.views.changed()
