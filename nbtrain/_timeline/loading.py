"""Continue a run from a file, all or nothing; or take only its weights or its best loss."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbtrain._build import set_data
from nbtrain._build.data_edits import DataEdits
from nbtrain._build.parts import Parts
from nbtrain._build.settings import LOCAL, adoptable
from nbtrain._compat.huggingface import put_merged_adapters
from nbtrain._config import TrainerConfig
from nbtrain._config.fields import LIVE
from nbtrain._credentials import hidden, lacking, refilled
from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError, NbtrainError, shown, some
from nbtrain._folder.files import Files, PathLike
from nbtrain._folder.lines import Line
from nbtrain._folder.long_history import history_in
from nbtrain._folder.origin.identity import layout
from nbtrain._history import History
from nbtrain._shards import refusal
from nbtrain._state import optimizer_state, outline
from nbtrain._state.capturing import preserved, state_in
from nbtrain._state.differences import later_averages
from nbtrain._step import switching
from nbtrain._timeline.hand_changes import HandChanges
from nbtrain.io._classic import set_reduction_factor
from nbtrain.io._finding import model_files, open_checkpoint
from nbtrain.io._format import DATA_KEY, Saved, read_checkpoint
from nbtrain.io._frozen import fill_in
from nbtrain.io._ledger import is_in_run_folder
from nbtrain.io._migrating import RULES
from nbtrain.io._weights import match_weights, put_weights

_AVERAGED = (
    "This run has averaged its metric functions over batches, and goes on so. For their values on the whole set, pass "
    "data to eval()."
)
_NO_BLOCKS = (
    "The history has the loss and the scores, but lacks older values of the other series, which lie in the run's "
    "folder under nbtrain-history. A file from save() has them all."
)
_NO_STATE_OF_DATA = (
    "A best model that is taken out of its run's folder lacks the state of the training data, so the batches that "
    "follow may differ from that run's."
)


@dataclass
class _Resumed:
    """What a load has made of a file, before the run takes it."""

    config: TrainerConfig
    line: Line
    notes: list[str] = field(default_factory=list)
    before_hooks: dict[str, Any] = field(default_factory=dict)


class Loader:
    def __init__(self, engine: Engine, files: Files, by_hand: HandChanges) -> None:
        self._engine, self._files, self._by_hand = engine, files, by_hand

    def check(self, saved: Saved) -> None:
        """Raise unless the file's weights fit the model."""
        self._fill_in(saved, strict=True)
        match_weights(self._engine.parts.objective.model, saved.weights).require_all(saved.path)

    def _fill_in(self, saved: Saved, *, strict: bool) -> None:
        if strict and saved.left_out and self._engine.parts.hardware.lockstep is not None:
            raise refusal("A file without its frozen weights", "Load it into a whole model, and save it with them.")
        fill_in(saved, self._engine.snapshots.base_weights(), strict=strict)

    def load(self, saved: Saved, *, is_own: bool, same_folder: bool) -> list[str]:
        """After `check`. Returns notices. `same_folder`: go on in the file's folder even if it is foreign."""
        builder, loop, old = self._engine.builder, self._engine.loop, self._engine.parts
        try:
            with preserved(builder, loop, unless_it_ends=True):
                resumed = self._resume(saved, saved.own) if saved.own else self._resume_foreign(saved, same_folder)
        except CheckpointError:
            raise
        except Exception as error:
            cause = error if isinstance(error, NbtrainError) else f"{type(error).__name__}: {error}"
            raise CheckpointError(f"Cannot resume from {saved.path}, and nothing was changed: {cause}") from error
        builder.draft.become(resumed.config, resumed.before_hooks)
        builder.follow_model()
        if not is_own:
            loop.ordering.doubt()
        left = Line(loop.journal.history, loop.journal.edits)
        is_same_run = old.seed == builder.parts.seed and len(resumed.line.history["train/loss"]) > 0
        losses = [line.history["train/loss"][:1] for line in (left, resumed.line)]
        shared = (
            left.shared(self._engine.snapshots.kept, resumed.line) if is_same_run and losses[0] == losses[1] else []
        )
        self._engine.snapshots.start_over([s for s in shared if s.step < loop.progress.step], pins_next=True)
        loop.journal.become(resumed.line.history, resumed.line.edits)
        self._choose_folder(saved, resumed.line, is_own, same_folder)
        added = later_averages(builder.parts, {"run": saved.own}) if saved.own else []
        loop.journal.event(loop.progress.step, "load", path=shown(saved.path), **({"added": added} if added else {}))
        return resumed.notes

    def _built_config(self) -> TrainerConfig:
        """A copy of the config, without assignments to live settings: those are edits, and belong to the old line."""
        config = self._engine.builder.draft.config.copy()
        vars(config).update({name: getattr(self._engine.parts.settings, name) for name in LIVE})
        return config

    def _resume(self, saved: Saved, own: Mapping[str, Any]) -> _Resumed:
        builder, loop, config = self._engine.builder, self._engine.loop, self._built_config()
        ours = config.serialize()
        theirs, before_hooks = refilled(own["settings"], ours), refilled(own.get("before_hooks", {}), {})
        # What a hook had assigned goes on, unless the code now starts from another value.
        first = {**ours, **builder.draft.before_hooks}
        in_code = builder.draft.in_code - {name for name, value in before_hooks.items() if first.get(name) == value}
        differing = {name for name in ours if name in theirs and theirs[name] != ours[name]}
        # In this run such a name was the user's own. Their code goes on reading its value, and the engine does not.
        own_names = {
            n for n in differing if f"own_{n}" in theirs and (n not in in_code or theirs[f"own_{n}"] == ours[n])
        }
        differing -= own_names
        adopted = differing & adoptable(theirs, builder.given, in_code, saved.path)
        config._absorb(
            {k: v for k, v in theirs.items() if k in adopted or k not in ours}, saved.path, check_spelling=False
        )
        if (edits := DataEdits.from_state(own.get("data_edits"))).first:
            set_data.learn_own_label(builder)
        builder.shelf.first, columns = edits.first, own["layout"].get("columns")
        vars(in_force := config.copy()).update({name: theirs[name] for name in own_names})
        parts = builder.rebuilt(
            in_force, adopted | own_names, columns=columns, edits=edits, keeps_old_rules=own["rules"] < RULES
        )
        if len(own["groups"]) != len(parts.groups):
            raise CheckpointError(
                f"{saved.path} has {len(own['groups'])} optimizers and this trainer {len(parts.groups)}. Build it with "
                "the same recipe, or take only the weights with restore_model()."
            )
        builder.take(parts)

        overruled = sorted((differing & in_code & set(config._names())) - LOCAL)
        listed = ", ".join(f"{n}={hidden(ours[n], n)!r} (saved: {hidden(theirs[n], n)!r})" for n in overruled)
        notes = [f"Settings given here win over the saved ones: {listed}."] if overruled else []
        if secrets := some(lacking(own["settings"], ours), 4):
            notes.append(f"Files hold no credentials, so if the run needs {secrets}, give that in your code.")
        state = state_in(saved)
        state["run"] = {**own, "trainable": {**parts.modes.changed_flags(), **own["trainable"]}}
        state["run"]["options"] = parts.objective.attributes.resumed(own.get("options", {}))
        notes += _fit_position(parts, state["run"])
        optimizer_state.resume(parts, loop, state, builder.given, overruled, notes)
        if [parts.target.name, parts.target.sign] != list(own["target"]):
            loop.judge.set_best(None)
        if parts.objective.keeps_old_rules and parts.objective.metrics.has_functions:
            notes.append(_AVERAGED)
        if "lr" in adopted and builder.has_chosen_rate:
            notes.append(f"The run goes on with its own lr={config.lr}.")
        if unused := some(own["knobs"].keys() - parts.knobs.keys()):
            notes.append(f"The saved value of the knob {unused} is unused, since this trainer has no such knob.")
        if {"epochs", "max_steps"} & set(overruled):
            loop.set_goal(loop.progress.goal, is_open=False)
        if missing := [name for name in own["parts"] if name not in parts.stateful]:
            notes.append(f"The saved state of {some(missing)} is unused, since this trainer has no such part.")
            if any(name.startswith("EMA") for name in missing):
                notes.append("So the model has the averaged weights. To go on from the trained ones, add EMA again.")
        notes += [loop.follow_batch_size(parts.data.train), *_layout_notes(parts, own["layout"])]
        notes.append(outline.difference(parts.objective, own.get("outline", {})))
        if parts.data.is_missing:
            notes.append(str(set_data.missing_data(builder)))
        builder.is_rate_open = own.get("is_rate_open", False) and "lr" not in overruled
        notes.append(_NO_BLOCKS if history_in(saved).get("blocks") else "")
        return _Resumed(config, Line.in_file(saved), notes, {k: v for k, v in before_hooks.items() if k not in in_code})

    def _resume_foreign(self, saved: Saved, same_folder: bool) -> _Resumed:
        builder, loop, config = self._engine.builder, self._engine.loop, self._built_config()
        if same_folder and saved.path.suffix == ".pth" and "checkpoint_suffix" not in builder.draft.in_code:
            config.checkpoint_suffix = ".pth"
            builder.take(builder.rebuilt(config, {"checkpoint_suffix"}))
        if builder.parts.objective.keeps_old_rules:
            builder.take(builder.rebuilt(config, (), keeps_old_rules=False))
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
            loop.judge.set_best(_best_loss_beside(saved, same_folder))
        return _Resumed(config, Line(History(), []), notes)

    def _choose_folder(self, saved: Saved, line: Line, is_own: bool, same_folder: bool) -> None:
        if not (is_own and (same_folder or (saved.own and is_in_run_folder(saved.path)))):
            self._files.start_new_folder(saved.path)
            return
        self._files.continue_folder(saved, line)
        if saved.own and self._engine.loop.progress.best is None and saved.own["progress"]["best"] is not None:
            self._files.best_file.retire(saved.own["target"][0])
        elif not saved.own and self._engine.parts.target.mode == "max":
            self._files.best_file.retire("loss")

    def restore_model(self, path: PathLike, *, strict: bool) -> Path:
        saved = open_checkpoint(path, mapped=True)
        self._fill_in(saved, strict=strict)
        match = match_weights(self._engine.parts.objective.model, saved.weights)
        if strict or not match.fitting:
            match.require_all(saved.path)
        self._put_weights(saved, match)
        switching.forget_averages(self._engine.parts.groups)
        for part in self._engine.parts.stateful.values():
            if part.is_an_average:
                part.load_state_dict({})
        self._by_hand.record_change({}, ["weights"])
        self._engine.journal.event(self._engine.loop.progress.step, "restore", path=shown(saved.path))
        left_out = f" {match.problems}" if match.problems else ""
        self._engine.notices.say(f"Restored {len(match.fitting)} tensors from {shown(saved.path)}.{left_out}")
        return saved.path

    def _put_weights(self, saved: Saved, match: Any) -> None:
        model = self._engine.parts.objective.model
        put_weights(model, match, saved.path)
        set_reduction_factor(model, saved.contents.get("r"))
        put_merged_adapters(model, (saved.own or {}).get("merged"))

    def take_best_loss(self, path: PathLike) -> None:
        bests = sorted(file for file in model_files(Path(path).expanduser()) if file.name.startswith("best_model."))
        saved = open_checkpoint(bests[0] if bests else path, peek=True)
        loss = saved.own["progress"]["best"] if saved.own else saved.loss
        if loss is None:
            raise CheckpointError(f"best_path is {saved.path}, which holds no loss. Point it at a best model.")
        self._engine.loop.judge.set_best(loss)


def _best_loss_beside(saved: Saved, same_folder: bool) -> float | None:
    """The best loss of a foreign run. Its folder's best model must not be replaced by a worse one."""
    losses = [saved.loss] if saved.path.name.startswith("best_model") else []
    for path in model_files(saved.path.parent) if same_folder else ():
        with contextlib.suppress(CheckpointError):
            if path.name.startswith("best_model") and (best := read_checkpoint(path, peek=True)).step <= saved.step:
                losses.append(best.loss)
    return min((loss for loss in losses if loss is not None), default=None)


def _fit_position(parts: Parts, run: dict[str, Any]) -> list[str]:
    """A place within one share of the data means nothing in another, so that epoch starts again. Returns notices."""
    now, then, progress = layout(parts), run["layout"], run["progress"]
    if (now["is_own"], now["is_own"] and now["ranks"]) == (
        bool(then.get("is_own")),
        bool(then.get("is_own")) and then["ranks"],
    ):
        return [_NO_STATE_OF_DATA] if run.get(DATA_KEY) and parts.data.train is not None else []
    run.update(data=None, data_of_ranks=None)
    if progress["phase"] != "train" or not progress["batch"]:
        return []
    run["progress"] = {**progress, "batch": 0, "samples": 0, "shift": 0, "place": None}
    return ["The ranks share the data in another way than in the saved run, so this epoch starts from its first batch."]


def _layout_notes(parts: Parts, then: Mapping[str, Any]) -> list[str]:
    now, notes = layout(parts), list[str]()
    if now["is_own"] or then.get("is_own"):
        return notes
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
