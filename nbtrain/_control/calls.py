"""How a training call begins, and how it ends as its trigger demands."""

import contextlib
from dataclasses import dataclass

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity, Call
from nbtrain._control.commands import End, Inbox, Rewind, Save
from nbtrain._control.driver import Driver
from nbtrain._control.requests import Requests
from nbtrain._control.rewind.rewinding import Rewinder
from nbtrain._control.saving import Saving
from nbtrain._errors import CheckpointError, ConfigError, TrainingInterrupted, shown
from nbtrain._loop.dispatcher import Dispatcher
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._results import RunResult, Status, scores
from nbtrain._signals import signals
from nbtrain._step.explaining import release_last_failure
from nbtrain._store.files import Files


@dataclass(frozen=True)
class Calls:
    builder: Builder
    loop: Loop
    dispatcher: Dispatcher
    files: Files
    saving: Saving
    requests: Requests
    rewinder: Rewinder
    activity: Activity
    inbox: Inbox
    driver: Driver
    notices: Notices

    def begin(self, call: Call) -> None:
        parts, progress = self.builder.parts, self.loop.progress
        if parts.data.train is None or not parts.groups:
            lacking = "parameters to train" if parts.data.train else "training data. Pass train_data to Trainer"
            raise ConfigError(f"This trainer has no {lacking}.")
        self.saving.begin(claims=call.kind != "step")
        self.activity.open(call, progress)
        display = "none" if parts.hardware.ranks.rank or call.is_reached(progress) else parts.settings.display
        self.driver.view.begin(call.kind, display, is_background=call.is_background)

    def get_ready(self) -> None:
        """At the start of a call, and of each slice of a background run."""
        release_last_failure()
        self.loop.enter_training_mode()
        self.loop.restart_clock()

    def conclude(self, call: Call, ending: End) -> RunResult:
        """Save as the ending demands, and tell the view."""
        status, reason, loop, progress = ending.status, ending.reason, self.loop, self.loop.progress
        if status == "interrupted":
            return self._interrupted(call, reason)
        goal, was_open, has_moved = progress.goal, progress.goal_open, progress.moves != call.first_moves
        if status == "finished" and goal is not None and progress.done(goal[0]) >= goal[1]:
            loop.set_goal(goal, is_open=False)
        if status != "finished":
            loop.journal.event(progress.step, "pause" if status == "paused" else "stop", reason=reason)
        step = progress.step
        if status == "stopped" or (status == "finished" and call.kind == "fit" and has_moved):
            if self.builder.parts.settings.save_checkpoints:
                self.saving.save(Save(keep=False))
            try:
                self._rewind_as_asked(call)
            except TrainingInterrupted:
                return self._interrupted(call, "")
            if call.kind == "fit":
                self.saving.write_best()
                loop.fire("on_fit_end")
            self.requests.serve()
        if call.is_single:
            self.saving.write_best_later(self.driver.view.after_cell)
        else:
            self.saving.write_best()
        result = self._close(call, status, reason)
        if status != "finished" and self.dispatcher.trainer() is not None:  # a dropped one has no output of its own
            saved = f" Saved {shown(result.checkpoint)}" if status == "stopped" and result.checkpoint else ""
            back = f" Rewound to step {loop.progress.step}." * (loop.progress.step != step)
            self.notices.say(f"{status.capitalize()} at step {step}{f': {reason}' if reason else ''}.{back}{saved}")
        # An interrupt during the last save must still cancel the queued cells.
        if self.builder.parts.hardware.ranks.any(signals.count > 0):
            loop.set_goal(goal, is_open=was_open)
            return self._interrupted(call, "SIGTERM" if signals.terminated else "")
        return result

    def _rewind_as_asked(self, call: Call) -> None:
        """A hook may ask for a rewind after a stop. The run has been saved by now."""
        for request in self.inbox.take_requests(Rewind)[-1:]:
            try:
                self.rewinder.rewind(request.command.target)
            except ConfigError as error:
                self.notices.say(str(error))
            call.checkpoint = call.checkpoint and self.files.newest

    def _interrupted(self, call: Call, reason: str) -> RunResult:
        parts, step, terminated = self.builder.parts, self.loop.progress.step, signals.take()
        call.request_end(End("interrupted", reason))
        self.loop.journal.event(step, "interrupt")
        checkpoint, outcome = None, "Not saved, since save_on_interrupt is off."
        try:
            with contextlib.suppress(KeyboardInterrupt):
                self.dispatcher.fire(parts.listeners["on_keyboard_interrupt"])
        finally:
            try:
                with contextlib.suppress(CheckpointError, KeyboardInterrupt):  # the save below tells of the disk
                    self.requests.serve()
            finally:
                if parts.settings.save_on_interrupt:
                    with contextlib.suppress(KeyboardInterrupt):  # from an on_checkpoint hook
                        checkpoint, outcome = self.saving.save_for_interrupt()
        with contextlib.suppress(CheckpointError):
            self.saving.write_best()
        message = f"Interrupted at step {step}{f' by {reason}' if reason else ''}. {outcome}"
        result = self._close(call, "interrupted", reason or "interrupted")
        terminated = signals.take() or terminated
        raises = not call.is_background and (parts.settings.raise_on_interrupt or reason == "SIGTERM")
        if not raises:
            self.notices.say(message)
        if terminated:
            signals.pass_on_termination(by_default=call.is_background)
        if raises:
            raise TrainingInterrupted(message, checkpoint or result.checkpoint)
        return result

    def _close(self, call: Call, status: Status, reason: str) -> RunResult:
        progress, summary = self.loop.progress, ""
        self.files.release()
        # This also keeps other ranks from reading the file too early.
        checkpoint = self.builder.parts.hardware.ranks.gather(call.checkpoint)[0]
        result = RunResult(status, reason, dict(progress.metrics), checkpoint)
        if (status, call.kind) == ("finished", "fit") and progress.moves != call.first_moves:
            numbers = f": {scores(result.metrics)}" if result.metrics else ""
            saved = f" Saved {shown(checkpoint)}" if checkpoint else ""
            summary = f"Finished at step {progress.step}, epoch {progress.epoch}{numbers}.{saved}"
        self._tell(call, "ready" if (status, call.kind) == ("finished", "step") else status, result, summary)
        return result

    def fail(self, call: Call, error: BaseException) -> None:
        """The call ends with an error. The run is at a step boundary, and can go on."""
        self._tell(call, "failed", None, "", error)
        self.saving.end_quietly()

    def _tell(
        self, call: Call, status: str, result: RunResult | None, summary: str, error: BaseException | None = None
    ) -> None:
        if self.inbox:
            self.inbox.collect()
            self.inbox.take_requests(End | Rewind)  # they were meant for this call
        was_open = call.is_open
        self.activity.close(call, status, result.reason if result else "", error)
        if was_open:
            self.driver.view.end(call.kind, result, summary, is_background=call.is_background)
        else:
            self.driver.view.changed()
