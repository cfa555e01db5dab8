"""`rewind` and `switch`: move along the run's lines, and keep the one that is left as a branch.

Until the folder's ledger is written, any failure puts the run back where it was. After that, the move stands.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

from nbtrain._build.builder import Builder
from nbtrain._control.activity import Activity
from nbtrain._control.rewind.best import BestModel
from nbtrain._control.rewind.by_hand import HandChanges
from nbtrain._control.rewind.replay import Replay
from nbtrain._control.rewind.travel import Travel
from nbtrain._control.saving import Saving
from nbtrain._errors import ConfigError, some
from nbtrain._loop.journal import RecordedEdit
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._store import moves
from nbtrain._store.branches import Branch, KeptLine, read_branches
from nbtrain._store.files import Files
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot, Snapshots

Arrival = tuple[int, list[Snapshot]]  # the last step that the two lines have in common, and the new line's snapshots


@dataclasses.dataclass(eq=False)
class Rewinder:
    """Owns the branches."""

    builder: Builder
    loop: Loop
    files: Files
    snapshots: Snapshots
    saving: Saving
    travel: Travel
    best: BestModel
    by_hand: HandChanges
    activity: Activity
    notices: Notices
    branches: dict[Branch, KeptLine] = dataclasses.field(default_factory=dict)

    def read_branches(self) -> None:
        """After a load: those of the folder that the run goes on in."""
        self.branches = read_branches(self.files.path, self.files.branch_records, self.loop.journal.history)

    def rewind(self, target: int | Literal["best"]) -> None:
        loop, now, line = self.loop, self.loop.progress.step, Line.of(self.loop.journal)
        step = self._step_of(target)
        wanted = line.before_changes_at(step) if target == "best" else line
        if step == now and len(wanted.edits) == len(line.edits):
            return
        self.saving.write_best()
        start = self.travel.start_for(wanted, step, self.snapshots.kept) if 0 <= step <= now else None
        if start is None:
            raise ConfigError(_out_of_reach(step, self.travel.first_step(line), now))
        self.travel.check_fit(start, f"rewind to step {step}")
        goal, is_open, replays = loop.progress.goal, loop.progress.goal_open, list[Replay]()
        before = self.builder.parts.settings, self.builder.structure, self.builder.parts.options.state()

        kept_edits = 0

        def go() -> Arrival:
            nonlocal kept_edits
            replays.append(replay := self.travel.replay(wanted, start, step))
            if not replay.is_true:
                self.saving.forget_best()
                self.travel.put(line, start)
            reached, edits = loop.progress.step, loop.journal.edits
            kept_edits = len(edits)
            if replay.is_true:
                loop.journal.become(line.history._until(reached), edits)  # with what cells had logged
            if goal is not None:  # what the last fit was to reach lies ahead again
                loop.set_goal(goal, is_open=is_open or loop.progress.done(goal[0]) < goal[1])
            return reached, [s for s in self.snapshots.kept if s.step <= reached and s.edits <= len(edits)]

        self._change_lines("rewind", line, step, go, None)
        self._tell_of(replays[0], line.edits[kept_edits:], before)

    def _step_of(self, target: int | Literal["best"]) -> int:
        progress = self.loop.progress
        if target != "best":
            return target if target >= 0 else progress.step + target
        if progress.best_step < 0:
            raise ConfigError("This run has no best model of its own yet. Train to the end of an epoch first.")
        return progress.best_step

    def _tell_of(self, replay: Replay, left: list[RecordedEdit], before: tuple[Any, Any, Any]) -> None:
        step, settings = self.loop.progress.step, self.builder.parts.settings
        if replay.difference:
            self.notices.say(
                f"The replay did not reproduce the loss of step {replay.checked + 1}: {replay.difference}. The run is "
                f"at step {step} instead, which needed no replay."
            )
        elif replay.drift:
            self.notices.say(
                f"The replay to step {step} was not exact, as some kernel is not deterministic: its losses drifted by "
                f"up to {replay.drift:.1g} of the recorded ones."
            )
        changes = [edit.values for edit in left if edit.kind == "change"]
        names = dict.fromkeys(name for change in changes for name in change.get("settings", ()))
        undone = [f"{name} is {settings[name]!r}" for name in names if settings[name] != before[0][name]]
        if self.builder.structure is not before[1] and any("layers" in change["others"] for change in changes):
            undone.append("the layers and parameter groups are as they were then")
        else:
            options = self.builder.parts.options
            now = options.state()
            assigned = dict.fromkeys(name for change in changes for name in change.get("options", ()))
            changed = [name for name in assigned if now.get(name) != before[2].get(name)]
            undone += [f"{name} is {options.value_of(name)!r}" for name in changed]
        if undone:
            self.notices.say(f"Your later changes stay with the branch, so here {some(undone, 5)}.")

    def branch_with_id(self, name: str) -> Branch:
        for branch, kept in self.branches.items():
            if kept.record.id == name:
                return branch
        raise ConfigError("That branch is no longer one of trainer.branches.")

    def switch(self, which: Any) -> None:
        listed = list(self.branches)
        if isinstance(which, int) and -len(listed) <= which < len(listed):
            which = listed[which]
        if not any(which is branch for branch in listed):
            raise ConfigError(f"{which!r} is not one of trainer.branches, which are: {listed or 'none yet'}.")
        self.saving.write_best()
        line, there = Line.of(self.loop.journal), self.branches[which]
        end = there.end or dataclasses.replace(self.travel.read(there.end_file), structure=there.structure)
        self.travel.check_fit(end, f"switch to {which}")
        common = int(min(self.loop.progress.step, which.step, line.common_steps(there.line)))
        own_settings = _assigned(line).keys() - _assigned(there.line).keys()
        settings = {name: self.builder.parts.settings[name] for name in own_settings}

        def go() -> Arrival:
            self.travel.put(there.line, end)
            if kept := {name: value for name, value in settings.items() if value != end.state["settings"][name]}:
                self.travel.follower.make_change({"settings": kept, "others": [], "token": ""})
            shared = line.shared(self.snapshots.kept, there.line)
            return common, [*shared, *there.pinned, *([end] if there.end else [])]

        self._change_lines("switch", line, which.step, go, which)

    def _change_lines(self, kind: str, line: Line, step: int, go: Callable[[], Arrival], to: Branch | None) -> None:
        """`go` brings the run in memory from the end of `line` to the new one."""
        loop, files, parts = self.loop, self.files, self.builder.parts
        files.catch_up()
        end_file = self.saving.save_end_of_line()
        end, home, there = self.snapshots.hold(), files.path, self.branches[to] if to else None
        summary = files.exporter.summary(line.history, loop.progress)
        pinned = [snapshot for snapshot in self.snapshots.kept if snapshot.is_pinned]
        with self.travel.leaving(line, end, step):
            common, snapshots = go()
            if change := self.by_hand.change_for_new_line():
                self.travel.follower.make_change(change)
            source = there.record.folder if there and there.home == home else ""
            move = moves.to_line(home, Line.of(loop.journal), common, line, source)
            move.removed = [there.record.id] if there else []
            record = move.leave_as_branch(end_file, loop.progress.step)
            move, record = parts.hardware.ranks.gather((move, record))[0]
            self.best.for_new_line(move.files_after(home).get(files.best_path.name), snapshots)
            loop.journal.event(loop.progress.step, kind, left=end.step)
            saved, interrupt = self.saving.change_lines(move)
        if to is not None:
            del self.branches[to]
        kept_end = None if end_file and end.is_on_disk else end
        kept = KeptLine(line, kept_end, record, files.path, pinned, end.structure)
        self.branches[
            Branch(summary, line.history, loop.progress.step, files.path / end_file if end_file else None)
        ] = kept
        self.snapshots.start_over(snapshots, pins_next=there is not None)
        self.activity.rest("paused")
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


def _out_of_reach(step: int, first: int | None, now: int) -> str:
    first = now if first is None else first
    reach = f"The steps within reach are {first} to {now}." if first < now else f"Only step {now} is within reach."
    advice = " A run that was loaded reaches back to its oldest checkpoint; save_n_checkpoints keeps more of them."
    return f"Cannot rewind to step {step}. {reach}{advice * (0 <= step < now)}"
