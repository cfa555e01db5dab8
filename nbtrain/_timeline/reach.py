"""Find the kept state to start from: a snapshot, a state of the run's stored past, or a checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, ConfigError
from nbtrain._folder import lines
from nbtrain._folder.lines import Line
from nbtrain._folder.past.states import Stored
from nbtrain._folder.saving import Saving
from nbtrain._state.differences import other_optimizer
from nbtrain._state.snapshots import Snapshot
from nbtrain.io._finding import model_files, step_of
from nbtrain.io._ledger import located, run_folder_of, subfolders
from nbtrain.io._weights import match_weights


@dataclasses.dataclass(frozen=True)
class Reach:
    engine: Engine
    saving: Saving

    def step_of(self, target: int | Literal["best"]) -> int:
        progress = self.engine.loop.progress
        if target != "best":
            return target if target >= 0 else progress.step + target
        if progress.best_step < 0:
            raise ConfigError("This run has no best model of its own yet. Train to the end of an epoch first.")
        return progress.best_step

    def start_for(
        self, line: Line, step: int, snapshots: Iterable[Snapshot], *, passed: int = -1, to_inspect: bool = False
    ) -> Snapshot | None:
        """The latest state of the line up to this step that every rank has. Each takes snapshots in its own time.

        `passed`: the caller stands at that step, so only a later state is of use, or one that no replay could reach.
        """
        ranks = self.engine.ranks

        def is_of_use(at: int, is_pinned: bool, is_before_spike: bool) -> bool:
            return passed - is_pinned < at <= step and (not is_before_spike or (to_inspect and at == step))

        usable = (s for s in snapshots if is_of_use(s.step, s.is_pinned, s.is_before_spike))
        own = {(s.moves, s.edits): s for s in usable if s.edits <= len(line.edits)}
        shared = set.intersection(*map(set, ranks.gather(list(own))))
        nearest = own[max(shared)] if shared else None
        if nearest is not None and (nearest.step == step or nearest.structure is not self.engine.builder.structure):
            return nearest  # a file does not say which layers it had

        def later_files() -> list[Path | Stored]:
            files = self._files(line, everywhere=nearest is None and passed < 0)
            kinds = ((at, one, getattr(one, "kind", "")) for at, one in files if nearest is None or at > nearest.step)
            return [one for at, one, kind in kinds if is_of_use(at, kind == "pinned", kind == "spike")]

        for file in ranks.from_first(later_files):
            with contextlib.suppress(CheckpointError), ranks.together():
                if isinstance(file, Stored):
                    return self.saving.past.read(file)
                if lines.label_on(line, file) is None:
                    raise CheckpointError(f"{file} lies on another line.")
                return self.read(file)
        return nearest

    def best_in_file(self, line: Line, step: int) -> Snapshot | None:
        """The folder's best model, if it is that step of this line."""

        def path_if_there() -> Path | None:
            path = self.saving.files.best_after_catching_up()
            label = path and lines.label_on(line, path)
            return path if label and label.step == step else None

        with contextlib.suppress(CheckpointError):
            if path := self.engine.ranks.from_first(path_if_there):
                with self.engine.ranks.together():
                    return self.read(path)
        return None

    def kept_steps(self, *, on_disk_only: bool = False, with_checkpoints: bool = False) -> list[int]:
        """The steps of the present line's snapshots and stored states."""
        stored = self._stored(Line.of(self.engine.journal))
        snapshots = [] if on_disk_only else [s.step for s in self.engine.snapshots.kept if not s.is_before_spike]
        files = self._files(Line.of(self.engine.journal), everywhere=False) if with_checkpoints else []
        return sorted(
            {
                *snapshots,
                *(step for step, one in files if isinstance(one, Path)),
                *(one.step for one in stored if one.kind != "spike"),
            }
        )

    def first_step(self, line: Line) -> int | None:
        """The earliest step that can be reached."""
        files = reversed(self._files(line, everywhere=True))
        on_disk = (
            at for at, one in files if (one.kind != "spike" if isinstance(one, Stored) else lines.label_on(line, one))
        )
        steps = [snapshot.step for snapshot in self.engine.snapshots.kept[:1]] + [next(on_disk, None)]
        return self.engine.ranks.gather(min((step for step in steps if step is not None), default=None))[0]

    def out_of_reach(self, action: str, step: int, line: Line) -> ConfigError:
        now = max(line.history.steps("train/loss")[-1:] or [self.engine.loop.progress.step])
        first = now if (first := self.first_step(line)) is None else first
        reach = f"The steps within reach are {first} to {now}." if first < now else f"Only step {now} is within reach."
        advice = (
            " A run that was loaded reaches as far back as keep_past_mb has had room for." if 0 <= step < now else ""
        )
        return ConfigError(f"Cannot {action}. {reach}{advice}")

    def _files(self, line: Line, *, everywhere: bool) -> list[tuple[int, Path | Stored]]:
        """The stored states of the line and the checkpoints that may lie on it, with their steps, the latest first."""
        files = self.saving.files
        paths = set(model_files(files.path))
        if everywhere:
            named = (Path(name).absolute() for name in _named_files(line))
            paths |= {path for folder in subfolders(files.path) for path in model_files(folder)}
            paths |= {path for path in (*files.former_files(), *map(located, named)) if path.is_file()}
        ranked: list[tuple[int, Path | Stored]] = []
        for path in sorted(paths, key=lambda path: (path.name.startswith("checkpoint"), path)):
            with contextlib.suppress(CheckpointError):
                ranked.append((step_of(path), path))
        # A stored state is from just before the next step, so it is later than a checkpoint of the same step.
        ranked += [(one.step, one) for one in self._stored(line)]
        return sorted(ranked, key=lambda entry: entry[0])[::-1]

    def _stored(self, line: Line) -> list[Stored]:
        """The line's stored states, in the run's folder and in all that the run has been in."""
        one_of_each_folder = {os.path.dirname(name): name for name in _named_files(line)}.values()
        named = [run_folder_of(Path(name).absolute()) for name in one_of_each_folder]
        return self.saving.past.on(line, [self.saving.files.path, *self.saving.files.former_folders(), *named])

    def read(self, path: Path) -> Snapshot:
        return lines.read_snapshot(path, self.engine.snapshots.base_weights)

    def check_fit(self, snapshot: Snapshot, action: str, *, with_any_optimizer: bool = False) -> None:
        if not with_any_optimizer and (cause := other_optimizer(self.engine.parts, snapshot.state)):
            raise ConfigError(f"Cannot {action}: {cause}. Build the trainer as it was then, or load a checkpoint.")
        if snapshot.structure is None or not snapshot.structure.can_be_put:
            problems = match_weights(self.engine.parts.objective.model, snapshot.state["model"]).problems
            if differences := problems.replace("the file", f"step {snapshot.step}"):
                raise ConfigError(f"Cannot {action}: the model's layers have changed since. {differences}")


def _named_files(line: Line) -> set[str]:
    return {event.detail["path"] for event in line.history.events if event.kind in ("save", "load")}
