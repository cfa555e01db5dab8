"""Continue a run from a file, all or nothing; or take only its weights or its best loss."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain._build import editing_data
from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import DataEdits
from nbtrain._build.parts import Parts
from nbtrain._build.settings import LOCAL, adoptable
from nbtrain._compat.huggingface import put_merged_adapters
from nbtrain._config import TrainerConfig
from nbtrain._config.fields import LIVE
from nbtrain._control.rewind.by_hand import HandChanges
from nbtrain._errors import CheckpointError, NbtrainError, shown, some
from nbtrain._history import History
from nbtrain._loop.loop import Loop
from nbtrain._notices import Notices
from nbtrain._scratch import copy_aside
from nbtrain._step import switching
from nbtrain._store import optimizer_state, outline
from nbtrain._store.exporting import layout
from nbtrain._store.files import Files, PathLike
from nbtrain._store.lines import Line
from nbtrain._store.runs import newest_run
from nbtrain._store.snapshots import Snapshots
from nbtrain._store.state import capture, restore, state_in, unread_in
from nbtrain.io._classic import set_reduction_factor
from nbtrain.io._finding import model_files, open_checkpoint
from nbtrain.io._format import Saved, read_checkpoint
from nbtrain.io._frozen import fill_in
from nbtrain.io._ledger import MODEL_FILE, run_folder_of
from nbtrain.io._weights import match_weights, put_weights


@dataclass
class _Resumed:
    """What a load has made of a file, before the run takes it."""

    config: TrainerConfig
    line: Line
    notes: list[str] = field(default_factory=list)
    before_hooks: dict[str, Any] = field(default_factory=dict)


class Loader:
    def __init__(
        self, builder: Builder, loop: Loop, files: Files, snapshots: Snapshots, by_hand: HandChanges, notices: Notices
    ) -> None:
        self._builder, self._loop, self._files = builder, loop, files
        self._snapshots, self._by_hand, self._notices = snapshots, by_hand, notices

    def load(self, path: PathLike | None, *, same_folder: bool = False) -> Path:
        """`same_folder`: go on in the file's folder even if another trainer wrote it."""
        builder, loop, old = self._builder, self._loop, self._builder.parts
        model = old.objective.model

        def fits(saved: Saved) -> bool:
            return not match_weights(model, {**dict.fromkeys(saved.left_out, ...), **saved.weights}).problems

        files, others = self._files, list[Path]()
        if path is None:
            saved, others = newest_run(files.output_path, old.settings.run_name, fits, files.created)
        else:
            saved = open_checkpoint(path, mapped=True)
        fill_in(saved, self._snapshots.base_weights())
        match_weights(model, saved.weights).require_all(saved.path)
        state, last, first = copy_aside(capture(old, loop)), loop.last, builder.shelf.first
        try:
            resumed = self._resume(saved, saved.own) if saved.own else self._resume_foreign(saved, same_folder)
        except BaseException as error:
            builder.shelf.first = first
            builder.take(old)
            restore(old, loop, state, last)
            if isinstance(error, CheckpointError) or not isinstance(error, Exception):
                raise
            cause = error if isinstance(error, NbtrainError) else f"{type(error).__name__}: {error}"
            raise CheckpointError(f"Cannot resume from {saved.path}, and nothing was changed: {cause}") from error
        builder.draft.become(resumed.config, resumed.before_hooks)
        builder.follow_model()
        left = Line(loop.journal.history, loop.journal.edits)
        is_same_run = old.seed == builder.parts.seed and len(resumed.line.history["train/loss"]) > 0
        losses = [line.history["train/loss"][:1] for line in (left, resumed.line)]
        shared = left.shared(self._snapshots.kept, resumed.line) if is_same_run and losses[0] == losses[1] else []
        self._snapshots.start_over([s for s in shared if s.step < loop.progress.step], pins_next=True)
        loop.journal.become(resumed.line.history, resumed.line.edits)
        self._choose_folder(saved, resumed.line, same_folder)
        loop.journal.event(loop.progress.step, "load", path=shown(saved.path))
        self._notices.say(f"Loaded {shown(saved.path)}: step {loop.progress.step}, {loop.progress.epoch} epochs done.")
        if others:
            names = some((folder.name for folder in others), 3)
            resumed.notes.append(
                f"Runs with other settings fit too: {names}. For one of those, pass load() its folder."
            )
        for note in filter(None, resumed.notes):
            self._notices.say(note)
        return saved.path

    def _built_config(self) -> TrainerConfig:
        """A copy of the config, without assignments to live settings: those are edits, and belong to the old line."""
        config = self._builder.draft.config.copy()
        vars(config).update({name: getattr(self._builder.parts.settings, name) for name in LIVE})
        return config

    def _resume(self, saved: Saved, own: Mapping[str, Any]) -> _Resumed:
        builder, loop, config, theirs = self._builder, self._loop, self._built_config(), own["settings"]
        ours, before_hooks = config.serialize(), own.get("before_hooks", {})
        newly_unread = unread_in(own) - config._unread
        config._unread |= newly_unread
        # What a hook had assigned goes on, unless the code now starts from another value.
        first = {**ours, **builder.draft.before_hooks}
        in_code = builder.draft.in_code - {name for name, value in before_hooks.items() if first.get(name) == value}
        differing = {name for name in ours if name in theirs and theirs[name] != ours[name]}
        adopted = differing & adoptable(theirs, builder.given, in_code, saved.path)
        config._absorb(
            {k: v for k, v in theirs.items() if k in adopted or k not in ours}, saved.path, check_spelling=False
        )
        if (edits := DataEdits.from_state(own.get("data_edits"))).first:
            editing_data.learn_own_label(builder)
        builder.shelf.first = edits.first
        parts = builder.rebuilt(config, adopted | newly_unread, columns=own["layout"].get("columns"), edits=edits)
        if len(own["groups"]) != len(parts.groups):
            raise CheckpointError(
                f"{saved.path} has {len(own['groups'])} optimizers and this trainer {len(parts.groups)}. Build it with "
                "the same recipe, or take only the weights with restore_model()."
            )
        builder.take(parts)

        overruled = sorted((differing & in_code & set(config._names())) - LOCAL)
        listed = ", ".join(f"{name}={ours[name]!r} (saved: {theirs[name]!r})" for name in overruled)
        notes = [f"Settings given here win over the saved ones: {listed}."] if overruled else []
        state = state_in(saved)
        state["run"] = {**own, "trainable": {**parts.modes.changed_flags(), **own["trainable"]}}
        state["run"]["options"] = parts.options.resumed(own.get("options", {}))
        optimizer_state.resume(parts, loop, state, builder.given, overruled, notes)
        if [parts.target.name, parts.target.sign] != list(own["target"]):
            loop.set_best(None)
        if "epochs" in overruled:
            loop.set_goal(loop.progress.goal, is_open=False)
        if missing := [name for name in own["parts"] if name not in parts.stateful]:
            notes.append(f"The saved state of {some(missing)} is unused, since this trainer has no such part.")
            if any(name.startswith("EMA") for name in missing):
                notes.append("So the model has the averaged weights. To go on from the trained ones, add EMA again.")
        notes += [loop.follow_batch_size(parts.data.train), *_layout_notes(parts, own["layout"])]
        notes.append(outline.difference(parts.objective, own.get("outline", {})))
        if parts.data.is_missing:
            notes.append(str(editing_data.missing_data(builder)))
        return _Resumed(config, Line.in_file(own), notes, {k: v for k, v in before_hooks.items() if k not in in_code})

    def _resume_foreign(self, saved: Saved, same_folder: bool) -> _Resumed:
        builder, loop, config = self._builder, self._loop, self._built_config()
        if same_folder and saved.path.suffix == ".pth" and "checkpoint_suffix" not in builder.draft.in_code:
            config.checkpoint_suffix = ".pth"
            builder.take(builder.rebuilt(config, {"checkpoint_suffix"}))
        parts = builder.parts
        self._put_weights(saved, match_weights(parts.objective.model, saved.weights))
        loop.load_state_dict({"progress": {"step": saved.step, "epoch": saved.epoch}})
        if parts.data.train is not None:
            parts.data.train.restore(saved.epoch, 0, [[], []])
        notes = [
            "Another trainer wrote this file, so the position inside the epoch is unknown: it starts from its first "
            "batch."
        ]
        optimizer_state.resume_foreign(parts.groups, loop.progress, saved, "lr" in builder.draft.in_code, notes)
        scaler, scaler_state = parts.objective.precision.scaler, saved.contents.get("scaler")
        if scaler is not None and isinstance(scaler_state, dict) and scaler_state:
            scaler.load_state_dict(scaler_state)
        if parts.target.mode == "min":
            loop.set_best(_best_loss_beside(saved, same_folder))
        return _Resumed(config, Line(History(), []), notes)

    def _choose_folder(self, saved: Saved, line: Line, same_folder: bool) -> None:
        is_in_run_folder = (
            MODEL_FILE.fullmatch(saved.path.name) and (run_folder_of(saved.path) / "config.json").exists()
        )
        if not (same_folder or (saved.own and is_in_run_folder)):
            self._files.start_new_folder(saved.path)
            return
        self._files.continue_folder(saved, line)
        if saved.own and self._loop.progress.best is None and saved.own["progress"]["best"] is not None:
            self._files.retire_best(saved.own["target"][0])
        elif not saved.own and self._builder.parts.target.mode == "max":
            self._files.retire_best("loss")

    def restore_model(self, path: PathLike, *, strict: bool) -> Path:
        saved = open_checkpoint(path, mapped=True)
        fill_in(saved, self._snapshots.base_weights(), strict=strict)
        match = match_weights(self._builder.parts.objective.model, saved.weights)
        if strict or not match.fitting:
            match.require_all(saved.path)
        self._put_weights(saved, match)
        switching.forget_averages(self._builder.parts.groups)
        for part in self._builder.parts.stateful.values():
            if part.is_an_average:
                part.load_state_dict({})
        self._by_hand.record_change({}, ["weights"])
        self._loop.journal.event(self._loop.progress.step, "restore", path=shown(saved.path))
        left_out = f" {match.problems}" if match.problems else ""
        self._notices.say(f"Restored {len(match.fitting)} tensors from {shown(saved.path)}.{left_out}")
        return saved.path

    def _put_weights(self, saved: Saved, match: Any) -> None:
        model = self._builder.parts.objective.model
        put_weights(model, match, saved.path)
        set_reduction_factor(model, saved.contents.get("r"))
        put_merged_adapters(model, (saved.own or {}).get("merged"))

    def take_best_loss(self, path: PathLike) -> None:
        bests = sorted(file for file in model_files(Path(path).expanduser()) if file.name.startswith("best_model."))
        saved = open_checkpoint(bests[0] if bests else path, peek=True)
        loss = saved.own["progress"]["best"] if saved.own else saved.loss
        if loss is None:
            raise CheckpointError(f"best_path is {saved.path}, which holds no loss. Point it at a best model.")
        self._loop.set_best(loss)


def _best_loss_beside(saved: Saved, same_folder: bool) -> float | None:
    """The best loss of a foreign run. Its folder's best model must not be replaced by a worse one."""
    losses = [saved.loss] if saved.path.name.startswith("best_model") else []
    for path in model_files(saved.path.parent) if same_folder else ():
        with contextlib.suppress(CheckpointError):
            if path.name.startswith("best_model") and (best := read_checkpoint(path, peek=True)).step <= saved.step:
                losses.append(best.loss)
    return min((loss for loss in losses if loss is not None), default=None)


def _layout_notes(parts: Parts, then: Mapping[str, Any]) -> list[str]:
    now, notes = layout(parts), []
    if now["ranks"] != then["ranks"]:
        notes.append(
            f"The run was saved with {then['ranks']} ranks and goes on with {now['ranks']}. No sample is repeated or "
            "missed, but the samples in a step, the steps in an epoch and random draws differ, so it is not exact."
        )
    if (
        None not in (now["samples"], then["samples"])
        and now["samples"] != then["samples"]
        and not parts.data.is_missing
    ):
        notes.append(f"The training data had {then['samples']} samples and has {now['samples']}: the order differs.")
    return notes
