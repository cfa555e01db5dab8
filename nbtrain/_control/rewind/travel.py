"""Bring the run in memory to a step of a line, by a snapshot or a checkpoint and then a replay. No file is written."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import DataEdits
from nbtrain._control.activity import Activity, Call
from nbtrain._control.commands import Inbox
from nbtrain._control.driver import Driver
from nbtrain._control.following import Follower
from nbtrain._control.rewind.replay import Replay
from nbtrain._control.saving import Saving
from nbtrain._errors import CheckpointError, ConfigError, TrainingInterrupted
from nbtrain._hardware.placing import HALF
from nbtrain._loop.loop import Loop
from nbtrain._results import RunResult, StepResult
from nbtrain._signals import signals
from nbtrain._store import lines
from nbtrain._store.files import Files
from nbtrain._store.lines import Line
from nbtrain._store.snapshots import Snapshot, Snapshots
from nbtrain._store.state import restore
from nbtrain.io._finding import model_files, step_of
from nbtrain.io._ledger import located, subfolders
from nbtrain.io._weights import match_weights

_ROUNDING, _HALF_ROUNDING = 1e-4, 2e-2  # as a share of a loss


@dataclasses.dataclass(frozen=True)
class Travel:
    builder: Builder
    loop: Loop
    files: Files
    snapshots: Snapshots
    saving: Saving
    follower: Follower
    activity: Activity
    inbox: Inbox
    driver: Driver

    def start_for(self, line: Line, step: int, snapshots: Iterable[Snapshot]) -> Snapshot | None:
        """The latest state of the line up to this step that every rank has. Each takes snapshots in its own time."""
        ranks = self.builder.parts.hardware.ranks
        own = {(s.moves, s.edits): s for s in snapshots if s.step <= step and s.edits <= len(line.edits)}
        shared = set.intersection(*map(set, ranks.gather(list(own))))
        nearest = own[max(shared)] if shared else None
        if nearest is not None and (nearest.step == step or nearest.structure is not self.builder.structure):
            return nearest  # a file does not say which layers it had
        for path in self._checkpoints(line, everywhere=nearest is None):
            with contextlib.suppress(CheckpointError):
                if (nearest.step if nearest else -1) < step_of(path) <= step and lines.label_on(line, path):
                    return self.read(path)
        return nearest

    def first_step(self, line: Line) -> int | None:
        """Of those that can be reached."""
        labels = (lines.label_on(line, path) for path in reversed(self._checkpoints(line, everywhere=True)))
        on_disk = (label.step for label in labels if label)
        steps = [snapshot.step for snapshot in self.snapshots.kept[:1]] + [next(on_disk, None)]
        return min((step for step in steps if step is not None), default=None)

    def _checkpoints(self, line: Line, *, everywhere: bool) -> list[Path]:
        """Those that may lie on the line, the latest first."""
        paths = set(model_files(self.files.path))
        if everywhere:
            paths |= {path for folder in subfolders(self.files.path) for path in model_files(folder)}
            named = {event.detail["path"] for event in line.history.events if event.kind in ("save", "load")}
            paths |= {path for name in named if (path := located(Path(name).absolute())).is_file()}
        ranked = []
        for path in paths:
            with contextlib.suppress(CheckpointError):
                ranked.append((step_of(path), path.name.startswith("checkpoint"), path))
        return [path for *_, path in sorted(ranked, reverse=True)]

    def read(self, path: Path) -> Snapshot:
        return lines.read_snapshot(path, self.snapshots.base_weights)

    def check_fit(self, snapshot: Snapshot, action: str) -> None:
        if snapshot.structure is None or not snapshot.structure.can_be_put:
            problems = match_weights(self.builder.parts.objective.model, snapshot.state["model"]).problems
            if differences := problems.replace("the file", f"step {snapshot.step}"):
                raise ConfigError(f"Cannot {action}: the model's layers have changed since. {differences}")

    @contextlib.contextmanager
    def leaving(self, line: Line, end: Snapshot, step: int) -> Iterator[None]:
        """Whatever stops the block, the run is back at `end`, the end of its line."""
        call, last, parts, view = Call("replay", "steps", step), self.loop.last, self.builder.parts, self.driver.view
        with self.activity.working(call, parts.hardware.accelerators):
            self.activity.open(call, self.loop.progress)
            view.begin("replay", "none" if parts.hardware.ranks.rank else parts.settings.display, is_background=False)
            try:
                yield
            except BaseException as error:
                self.saving.forget_best()
                self.put(line, end, last)
                if isinstance(error, KeyboardInterrupt):
                    if signals.take():
                        signals.pass_on_termination(by_default=False)
                    message = f"The rewind was interrupted. The run is still at step {end.step}."
                    raise TrainingInterrupted(message) from None
                raise
            finally:
                self.activity.close(call, None)
                view.end("replay", RunResult("paused"), "", is_background=False)

    def put(self, line: Line, snapshot: Snapshot, last: StepResult | None = None) -> None:
        """Set the run to a snapshot of this line."""
        builder, structure = self.builder, snapshot.structure
        if structure is not None and structure is not builder.structure and structure.can_be_put:
            builder.put_structure(structure)
        self.follower.put_settings(
            snapshot.state["settings"], DataEdits.from_state(snapshot.state["run"].get("data_edits"))
        )
        restore(builder.parts, self.loop, snapshot.state, last)
        builder.follow_model()
        builder.draft.show_built_values(builder.parts.settings)
        self.loop.follow_batch_size(builder.parts.data.train)
        earlier = line.up_to(snapshot)
        self.loop.journal.become(earlier.history, earlier.edits)

    def replay(self, line: Line, start: Snapshot, step: int, *, keeps_best: bool = True) -> Replay:
        self.put(line, start)
        self.loop.enter_training_mode()
        self.loop.restart_clock()
        try:
            with self.activity.timing.doing("replaying", step - start.step) as task:

                def after_transition() -> None:
                    task.begun = self.loop.progress.step - start.step + 1
                    self.follower.after_hooks()  # its edit is among the recorded ones
                    if self.loop.take_new_best() and keeps_best:
                        self.saving.keep_best()

                replay = Replay(
                    line, start, step, self._rounding(), self.loop, self.follower, self.inbox, after_transition
                )
                ending = self.driver.drive(Call("replay", "steps", step), self.loop, replay)
        except ArithmeticError as error:
            replay.fail(f"it was finite then, and now raises {type(error).__name__}")
        else:
            if ending is None or ending.status == "interrupted":
                raise KeyboardInterrupt
        return replay

    def _rounding(self) -> float:
        objective = self.builder.parts.objective
        is_half = objective.precision.dtype is not None or any(p.dtype in HALF for p in objective.model.parameters())
        is_coarse = self.builder.parts.hardware.accelerators and torch.get_float32_matmul_precision() != "highest"
        return _HALF_ROUNDING if is_half or is_coarse else _ROUNDING
