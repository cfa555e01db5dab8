"""`rewind` and `switch`: move along the run's lines, and keep the one that is left as a branch."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity, Call
from nbtrain._control.commands import Inbox, Save
from nbtrain._control.driver import Driver
from nbtrain._control.following import Follower
from nbtrain._control.replay import Replay
from nbtrain._control.saving import Saving
from nbtrain._errors import ConfigError, TrainingInterrupted
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._results import RunResult, StepResult
from nbtrain._signals import signals
from nbtrain._store import lines
from nbtrain._store.exporting import Exporter
from nbtrain._store.files import Files
from nbtrain._store.lines import Branch, KeptLine, Line, Start
from nbtrain._store.snapshots import Snapshot, Snapshots
from nbtrain._store.state import capture, restore
from nbtrain.io._weights import match_weights


@dataclasses.dataclass(eq=False)
class Rewinder:
    """Owns the branches."""

    builder: Builder
    loop: Loop
    files: Files
    snapshots: Snapshots
    saving: Saving
    follower: Follower
    activity: Activity
    inbox: Inbox
    driver: Driver
    notices: Notices
    branches: dict[Branch, KeptLine] = dataclasses.field(default_factory=dict)

    def forget_branches(self) -> None:
        self.branches = {}

    def rewind(self, step: int) -> None:
        loop, now = self.loop, self.loop.progress.step
        if step == now:
            return
        self.saving.write_best()
        line = Line.of(loop.journal)
        starts = self._starts(line, self.snapshots.kept)
        usable = [start for start in starts if start.step <= step]
        if step > now or not usable:
            raise ConfigError(_out_of_reach(step, starts[0].step if starts else now, now))
        start = usable[-1].read()
        self._check_fit(start, f"rewind to step {step}")
        goal, is_open = loop.progress.goal, loop.progress.goal_open
        branch, left, end = self._leave(line, step)
        with self._replaying(line, end, step):
            replay = self._replay(line, start, step)
            if replay.differs:
                self.saving.forget_best()
                self._put(line, start)
            else:
                if self._has_lost_best(left):
                    self._regain_best(line, usable)
                loop.journal.become(line.history._until(step), loop.journal.edits)  # with what cells had logged
        step = branch.left_for = loop.progress.step
        if goal is not None:  # what the last fit was to reach lies ahead again
            loop.set_goal(goal, is_open=is_open or loop.progress.done(goal[0]) < goal[1])
        self._arrive(branch, left, step, [snapshot for snapshot in self.snapshots.kept if snapshot.step <= step])
        self._finish("rewind", branch, left)
        if replay.differs:
            self.notices.say(
                f"The replay did not reproduce the loss of step {replay.checked + 1}: the model or a setting was "
                f"changed by hand, or some kernel is not deterministic. The run is at step {step} instead, a true "
                "snapshot."
            )

    def switch(self, which: Any) -> None:
        listed = list(self.branches)
        if isinstance(which, int) and -len(listed) <= which < len(listed):
            which = listed[which]
        if not any(which is branch for branch in listed):
            raise ConfigError(f"{which!r} is not one of trainer.branches, which are: {listed or 'none yet'}.")
        self.saving.write_best()
        line, there = Line.of(self.loop.journal), self.branches[which]
        wanted = there.end if isinstance(there.end, Snapshot) else lines.read_snapshot(there.end)
        self._check_fit(wanted, f"switch to {which}")
        common = line.common_steps(there.line, min(self.loop.progress.step, which.step))
        shared = [
            s for s in self.snapshots.kept if s.step <= common and line.edits[: s.edits] == there.line.edits[: s.edits]
        ]
        branch, left, end = self._leave(line, which.step)
        with self._replaying(line, end, which.step):
            self._put(there.line, wanted)
            # A later best model is among the branch's own files.
            if self._has_lost_best(left) and self.loop.progress.best_step <= common:
                self._regain_best(there.line, self._starts(there.line, shared))
        del self.branches[which]
        self._arrive(branch, left, common, shared + ([wanted] if there.end is wanted else []))
        if there.folder is not None:
            left.folder = self.files.bring_back(there.folder, left.folder, common)
        self._finish("switch", branch, left)
        if isinstance(there.end, Path) and self.builder.parts.hardware.ranks.rank == 0:
            there.end.unlink(missing_ok=True)

    def _starts(self, line: Line, snapshots: list[Snapshot]) -> list[Start]:
        """Those that every rank has, oldest first. Each rank takes snapshots in its own time."""
        folders = [self.files.path, *(kept.folder for kept in self.branches.values() if kept.folder)]
        found = lines.starts(line, snapshots, folders)
        shared = set.intersection(*map(set, self.builder.parts.hardware.ranks.gather(list(found))))
        return [found[moves] for moves in sorted(shared)]

    def _check_fit(self, snapshot: Snapshot, action: str) -> None:
        parts = self.builder.parts
        if problems := match_weights(parts.objective.model, snapshot.state["model"]).problems:
            differences = problems.replace("the file", f"step {snapshot.step}")
            raise ConfigError(f"Cannot {action}: the model's layers have changed since. {differences}")
        then = [len(state["param_groups"]) for state in snapshot.state["optimizers"]]
        if any(count < len(group.optimizer.param_groups) for count, group in zip(then, parts.groups, strict=False)):
            raise ConfigError(
                f"Cannot {action}: parameter groups were added to the optimizer after step {snapshot.step}."
            )

    def _leave(self, line: Line, step: int) -> tuple[Branch, KeptLine, Snapshot]:
        """The present line as a branch, and its end. That is written to disk if memory has no room to keep it."""
        self.files.catch_up()
        parts, progress = self.builder.parts, self.loop.progress
        end = Snapshot.of(capture(parts, self.loop), self.loop)
        has_room = self._reserved() + end.size <= parts.settings.snapshot_budget_mb * 1e6 / 2
        summary = Exporter(self.builder).summary(f"branch to step {end.step}", line.history, progress)
        return Branch(summary, step), KeptLine(line, end if has_room else self.saving.save_branch(), progress.best), end

    def _reserved(self) -> int:
        return sum(kept.size for kept in self.branches.values())

    @contextlib.contextmanager
    def _replaying(self, line: Line, end: Snapshot, step: int) -> Iterator[None]:
        """Whatever stops a replay, the run is back at the end of its line."""
        call, last, parts, view = Call("replay", "steps", step), self.loop.last, self.builder.parts, self.driver.view
        with self.activity.working(call, parts.hardware.accelerators):
            self.activity.open(call, self.loop.progress)
            view.begin("replay", "none" if parts.hardware.ranks.rank else parts.settings.display, is_background=False)
            try:
                yield
            except BaseException as error:
                self.saving.forget_best()
                self._put(line, end, last)
                if isinstance(error, KeyboardInterrupt):
                    signals.take()
                    raise TrainingInterrupted(
                        f"The rewind was interrupted. The run is still at step {end.step}."
                    ) from None
                raise
            finally:
                self.activity.close(call, None)
                view.end("replay", RunResult("paused"), "", is_background=False)

    def _put(self, line: Line, snapshot: Snapshot, last: StepResult | None = None) -> None:
        """Set the run to a snapshot of this line."""
        restore(self.builder.parts, self.loop, snapshot.state, last)
        self.builder.follow_model()
        self.builder.draft.show_built_values(self.builder.parts.settings)
        self.loop.follow_batch_size(self.builder.parts.data.train)
        earlier = line.up_to(snapshot)
        self.loop.journal.become(earlier.history, earlier.edits)

    def _replay(self, line: Line, start: Snapshot, step: int) -> Replay:
        self._put(line, start)
        self.loop.enter_training_mode()
        self.loop.restart_clock()
        replay = Replay(line, start, step, self.loop, self.inbox, self._after_transition)
        try:
            ending = self.driver.drive(Call("replay", "steps", step), self.loop, replay)
        except ArithmeticError:  # the recorded step was finite
            replay.differs = True
        else:
            if ending is None or ending.status == "interrupted":
                raise KeyboardInterrupt
        return replay

    def _after_transition(self) -> None:
        self.follower.after_hooks()  # its edit is among the recorded ones
        if self.loop.take_new_best():
            self.saving.keep_best()

    def _has_lost_best(self, left: KeptLine) -> bool:
        """Whether the best model of this step was replaced, on disk, by one from the future that is being left."""
        parts, progress = self.builder.parts, self.loop.progress
        was_replaced = parts.settings.save_checkpoints and progress.best_step >= 0 and left.best != progress.best
        if not was_replaced:
            self.saving.forget_best()
        return was_replaced and not parts.hardware.ranks.gather(self.saving.has_unwritten_best)[0]

    def _regain_best(self, line: Line, starts: list[Start]) -> None:
        loop = self.loop
        best_step, here, last = loop.progress.best_step, Snapshot.of(capture(self.builder.parts, loop), loop), loop.last
        if earlier := [start for start in starts if start.step <= best_step]:
            if self._replay(line, earlier[-1].read(), best_step).differs:
                self.saving.forget_best()
            else:
                self.saving.keep_best()
            self._put(line, here, last)

    def _arrive(self, branch: Branch, left: KeptLine, common: int, snapshots: list[Snapshot]) -> None:
        """Put the files of the line that was left aside, and keep it as a branch."""
        self.branches[branch] = left
        budget = self.builder.parts.settings.snapshot_budget_mb
        self.snapshots.start_over(snapshots, self._reserved(), budget, self.loop.progress.step)
        self.activity.rest("paused")
        left.folder = self.files.set_aside(common)

    def _finish(self, kind: str, branch: Branch, left: KeptLine) -> None:
        parts = self.builder.parts
        self.loop.journal.event(self.loop.progress.step, kind, left=branch.step)
        with self.activity.working(None, parts.hardware.accelerators):
            # With the newest files moved aside, a load after a restart would otherwise find an old step, or none.
            if parts.hardware.ranks.gather(left.folder is not None)[0] and parts.settings.save_checkpoints:
                self.saving.save(Save(keep=False))
            self.saving.end()
            self.loop.fire("on_rewind")


def _out_of_reach(step: int, first: int, now: int) -> str:
    reach = f"The steps within reach are {first} to {now}." if first < now else f"Only step {now} is within reach."
    advice = " To reach further back in later runs, raise snapshot_budget_mb or save checkpoints more often."
    return f"Cannot rewind to step {step}. {reach}{advice * (step < now)}"
