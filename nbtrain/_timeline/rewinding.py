"""`rewind` and `switch`: move along the run's lines, and keep the one that is left as a branch.

Until the folder's ledger is written, any failure puts the run back where it was. After that, the move stands.
"""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, ConfigError, NbtrainError, shown, some
from nbtrain._folder import moves
from nbtrain._folder.branches import Branch, KeptLine, read_branches
from nbtrain._folder.lines import Line
from nbtrain._folder.saving import Saving
from nbtrain._history import History
from nbtrain._loop.journal import RecordedEdit
from nbtrain._state.differences import other_optimizer
from nbtrain._state.snapshots import Snapshot
from nbtrain._timeline.hand_changes import HandChanges
from nbtrain._timeline.regaining import Regainer
from nbtrain._timeline.replay import Replay
from nbtrain._timeline.rescoring import Rescoring
from nbtrain._timeline.travel import Travel
from nbtrain.io._ledger import BranchRecord, located

Arrival = tuple[int, list[Snapshot]]  # the last step that the two lines have in common, and the new line's snapshots


@dataclasses.dataclass(eq=False)
class Rewinder:
    """Owns the branches."""

    engine: Engine
    saving: Saving
    travel: Travel
    regainer: Regainer
    rescoring: Rescoring
    by_hand: HandChanges
    branches: dict[Branch, KeptLine] = dataclasses.field(default_factory=dict)

    def keep_line(self) -> KeptLine:
        """Before a load: save the end of the present line, so that it can become a branch."""
        self.saving.best.write_together()
        line, end_file, files = Line.of(self.engine.journal), self.saving.save_end_of_line(), self.saving.files
        record = BranchRecord(secrets.token_hex(4), end_file, "", 0)
        pinned = [snapshot for snapshot in self.engine.snapshots.kept if snapshot.is_pinned]
        end = None if end_file else self.engine.snapshots.hold()
        summary = files.exporter.summary(line.history, self.engine.loop.progress)
        return KeptLine(lambda: (summary, line), end, record, files.path, pinned, self.engine.builder.structure)

    def read_branches(self, left: KeptLine | None, *, is_same_run: bool) -> None:
        """After a load: those of the folder that the run goes on in, those that no folder lists, and the line left."""
        unlisted = {
            branch: kept
            for branch, kept in self.branches.items()
            if kept.is_of_other_run or (is_same_run and (not kept.record.end or kept.end_file.exists()))
        }
        if left is not None:
            left.is_of_other_run = not is_same_run
            if left.record.end or is_same_run:
                unlisted[Branch(left.read()[0].step, self.engine.loop.progress.step, left)] = left
        self.branches = read_branches(
            self.saving.files.path, self.saving.files.branch_records, self.engine.journal.history
        )
        known = {
            self.saving.files.newest and located(self.saving.files.newest),
            *(kept.end_file for kept in self.branches.values()),
        }
        listed = {kept.record.id for kept in self.branches.values()}  # a copy of the folder has the same branches
        self.branches |= {
            branch: kept
            for branch, kept in unlisted.items()
            if kept.record.id not in listed and not (kept.record.end and kept.end_file in known)
        }

    def newest_histories(self, count: int) -> dict[str, History]:
        """For a view, by the branches' ids. One that cannot be read is shown as empty."""
        found = {}
        for kept in list(self.branches.values())[-count:]:
            try:
                found[kept.record.id] = kept.line.history
            except CheckpointError:
                found[kept.record.id] = History()
        return found

    def end_of_other_run(self, which: Any) -> Path | None:
        """The file to load, if that branch is another run than the present one."""
        kept = self.branches[self._branch(which)]
        return kept.end_file if kept.is_of_other_run else None

    def _branch(self, which: Any) -> Branch:
        listed = list(self.branches)
        if isinstance(which, int) and -len(listed) <= which < len(listed):
            which = listed[which]
        if not any(which is branch for branch in listed):
            raise ConfigError(f"{which!r} is not one of trainer.branches, which are: {listed or 'none yet'}.")
        return which

    def rewind(self, target: int | Literal["best"]) -> None:
        loop, now, line = self.engine.loop, self.engine.loop.progress.step, Line.of(self.engine.journal)
        step = self.travel.reach.step_of(target)
        wanted = line.before_changes_at(step, loop.progress.best_changes) if target == "best" else line
        if step == now and len(wanted.edits) == len(line.edits):
            return
        self.saving.best.write_together()
        start = self.travel.reach.start_for(wanted, step, self.engine.snapshots.kept) if 0 <= step <= now else None
        if start is None:
            raise self.travel.reach.out_of_reach(f"rewind to step {step}", step, line)
        # Another kind of optimizer can start afresh there, but makes no step again, and its schedule cannot go back.
        may_restart = start.step == step and not any(group.scheduler for group in self.engine.parts.groups)
        self.travel.reach.check_fit(start, f"rewind to step {step}", with_any_optimizer=may_restart)
        goal, is_open, replays = loop.progress.goal, loop.progress.goal_open, list[Replay]()
        before = self.engine.parts.settings, self.engine.builder.structure, self._assigned_values(line)

        kept_edits = 0

        def go() -> Arrival:
            nonlocal kept_edits
            replays.append(replay := self.travel.replay(wanted, start, step))
            if not replay.is_true:
                self.saving.best.forget()
                self.travel.put(line, start)
            reached, edits = loop.progress.step, loop.journal.edits
            kept_edits = len(edits)
            if replay.is_true:
                loop.journal.become(line.history._until(reached), edits)  # with what cells had logged
            if goal is not None:  # what the last fit was to reach lies ahead again
                loop.set_goal(goal, is_open=is_open or loop.progress.done(goal[0]) < goal[1])
            return reached, [s for s in self.engine.snapshots.kept if s.step <= reached and s.edits <= len(edits)]

        self._change_lines("rewind", line, step, go, None)
        self._tell_of(replays[0], line.edits[kept_edits:], before)
        if cause := other_optimizer(self.engine.parts, start.state):
            self.engine.snapshots.pin_next()
            self.engine.notices.say(f"The optimizer starts afresh at step {step}, since {cause}.")
        if target == "best" and loop.progress.best_terms and self.rescoring.bring_up_to_date():
            self.saving.end()

    def return_to_whole_step(self) -> bool:
        """A failure has left a step half made, so the steps before it are made again. Returns whether they could be."""
        loop, line = self.engine.loop, Line.of(self.engine.journal)
        step, goal, is_open = loop.whole_until, loop.progress.goal, loop.progress.goal_open
        if step != loop.progress.step or self.engine.ranks.size > 1:  # a replay needs every rank
            return False
        if (start := self.travel.reach.start_for(line, step, self.engine.snapshots.kept)) is None:
            return False
        with contextlib.suppress(Exception), self.travel.leaving(line, self.engine.snapshots.hold(), step):
            if (replay := self.travel.replay(line, start, step, keeps_best=False)).difference:
                raise NbtrainError(replay.difference)
            loop.journal.become(line.history._until(step), loop.journal.edits)
            loop.set_goal(goal, is_open=is_open)
            self.engine.snapshots.pin_next()
            return True
        return False

    def _tell_of(self, replay: Replay, left: list[RecordedEdit], before: tuple[Any, Any, Any]) -> None:
        step, settings = self.engine.loop.progress.step, self.engine.parts.settings
        if replay.difference:
            self.engine.notices.say(
                f"The replay did not reproduce the loss of step {replay.checked + 1}: {replay.difference}. The run is "
                f"at step {step} instead, which needed no replay."
            )
        elif replay.drift.largest:
            self.engine.snapshots.pin_next()  # no replay would arrive at these very weights again
            self.engine.notices.say(replay.drift.in_words(step))
        changes = [edit.values for edit in left if edit.kind == "change"]
        names = dict.fromkeys(name for change in changes for name in change.get("settings", ()))
        undone = [f"{name} is {settings[name]!r}" for name in names if settings[name] != before[0][name]]
        if self.engine.builder.structure is not before[1] and any("layers" in change["others"] for change in changes):
            undone.append("the layers and parameter groups are as they were then")
        else:
            assigned = dict.fromkeys(name for change in changes for name in change.get("options", ()))
            now = {name: self._shown(name) for name in assigned}
            undone += [f"{name} is {value}" for name, value in now.items() if value != before[2][name]]
        if undone:
            self.engine.notices.say(f"Your later changes stay with the branch, so here {some(undone, 5)}.")

    def _assigned_values(self, line: Line) -> dict[str, str]:
        changes = (edit.values for edit in line.edits if edit.kind == "change")
        return {name: self._shown(name) for change in changes for name in change.get("options", ())}

    def _shown(self, attribute: str) -> str:
        return f"{self.engine.parts.objective.attributes.value_of(attribute)!r:.200}"

    def branch_with_id(self, name: str) -> Branch:
        for branch, kept in self.branches.items():
            if kept.record.id == name:
                return branch
        raise ConfigError("That branch is no longer one of trainer.branches.")

    def discard(self, which: Any) -> None:
        """Delete a branch. One that is another run, which a load has left, keeps its own folder."""
        which, files = self._branch(which), self.saving.files
        kept, others = self.branches[which], [kept for branch, kept in self.branches.items() if branch is not which]
        if kept.home == files.path:
            with self.engine.ranks.together():
                files.discard(kept.record, {other.record.end for other in others})
                with contextlib.suppress(CheckpointError):  # a branch that cannot be read may need any state
                    if files.is_writer:
                        self.saving.past.keep_only([Line.of(self.engine.journal), *(other.line for other in others)])
        elif kept.record.end and not kept.is_of_other_run:
            raise ConfigError(f"That branch lies in {shown(kept.home)}. Load that folder to discard it.")
        del self.branches[which]

    def switch(self, which: Any) -> None:
        which = self._branch(which)
        self.saving.best.write_together()
        line, there = Line.of(self.engine.journal), self.branches[which]
        end = there.end or dataclasses.replace(self.travel.reach.read(there.end_file), structure=there.structure)
        self.travel.reach.check_fit(end, f"switch to {which}")
        common = int(min(self.engine.loop.progress.step, which.step, line.common_steps(there.line)))
        own_settings = _assigned(line).keys() - _assigned(there.line).keys()
        settings = {name: self.engine.parts.settings[name] for name in own_settings}

        def go() -> Arrival:
            self.travel.put(there.line, end)
            if kept := {name: value for name, value in settings.items() if value != end.state["settings"][name]}:
                self.travel.follower.make_change({"settings": kept, "others": [], "token": ""})
            shared = line.shared(self.engine.snapshots.kept, there.line)
            return common, [*shared, *there.pinned, *([end] if there.end else [])]

        self._change_lines("switch", line, which.step, go, which)

    def _change_lines(self, kind: str, line: Line, step: int, go: Callable[[], Arrival], to: Branch | None) -> None:
        """`go` brings the run in memory from the end of `line` to the new one."""
        loop, files, parts = self.engine.loop, self.saving.files, self.engine.parts
        with self.engine.ranks.together():
            files.catch_up()
        end_file = self.saving.save_end_of_line()
        end, home, there = self.engine.snapshots.hold(), files.path, self.branches[to] if to else None
        summary = files.exporter.summary(line.history, loop.progress)
        pinned = [snapshot for snapshot in self.engine.snapshots.kept if snapshot.is_pinned]
        with self.travel.leaving(line, end, step):
            common, snapshots = go()
            if change := self.by_hand.change_for_new_line():
                self.travel.follower.make_change(change)
            source = there.record.folder if there and there.home == home else ""
            move = moves.to_line(home, Line.of(loop.journal), common, line, source)
            move.removed = [there.record.id] if there else []
            record = move.leave_as_branch(end_file, loop.progress.step)
            move, record = parts.hardware.ranks.gather((move, record))[0]
            self.regainer.for_new_line(move.files_after(home).get(files.best_path.name), snapshots)
            loop.journal.event(loop.progress.step, kind, left=end.step)
            saved, interrupt = self.saving.change_lines(move)
        if to is not None:
            del self.branches[to]
        kept_end = None if end_file and end.is_on_disk else end
        kept = KeptLine(lambda: (summary, line), kept_end, record, files.path, pinned, end.structure)
        self.branches[Branch(summary.step, loop.progress.step, kept)] = kept
        self.engine.snapshots.start_over(snapshots, pins_next=there is not None)
        self.engine.activity.rest("paused")
        try:
            files.finish_move()
        finally:
            self.saving.end()
        if saved is not None:
            self.saving.announce(saved)
        loop.fire("on_rewind")
        if interrupt is not None:
            raise interrupt


def _assigned(line: Line) -> dict[str, Any]:
    """The settings that the user has assigned on a line."""
    return {k: v for edit in line.edits if edit.kind == "change" for k, v in edit.values.get("settings", {}).items()}
