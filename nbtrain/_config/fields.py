"""`TrainerConfig` and `TrainingArgs`. Coqpit cannot read postponed annotations, so this module has none."""

import argparse
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbtrain._config.settings import Settings
from nbtrain._config.values import annotations, describe, is_finite, read_numbers
from nbtrain._errors import ConfigError

_LEAST = {
    "epochs": 0,
    "max_steps": 0,
    "batch_size": 1,
    "eval_batch_size": 1,
    "lr": 0,
    "weight_decay": 0,
    "grad_clip": 0,
    "grad_accum_steps": 1,
    "run_eval_steps": 1,
    "save_step": 1,
    "save_n_checkpoints": 1,
    "snapshot_budget_mb": 0,
    "snapshot_disk_mb": 0,
    "keep_past_mb": 0,
    "warmup_steps": 0,
    "eval_batches": 1,
}
LIVE = ("lr", "weight_decay", "grad_clip")  # the settings that `Trainer.set` edits
# Settings of ours that Coqui's and Mozilla's trainers lack. In their configs, a model may use these names itself.
NOT_COQUIS = ("warmup_steps", "eval_batches", "hparams", "max_steps", "group_by_length")
_NAMES = ("optimizer", "lr_scheduler", "recipe")
_OPTIONS = ("optimizer_params", "lr_scheduler_params", "recipe_params")


@dataclass
class TrainerConfig(Settings):
    """The settings of a run. Any of them can also be given to `Trainer` as a keyword.

    Subclass it to keep your own settings with the run. A setting of the optimizer or the schedule may be a list,
    with one value for each optimizer.

    Attributes:
        output_path: The folder in which the run's own folder is made.
        run_name: The start of the name of the run's folder. A bare `load()` looks for runs with this name.
        epochs: How far a bare `fit()` trains, and the length of schedules that need one.
        max_steps: How far a bare `fit()` trains, and the length of schedules, counted in steps. It takes the place of
            `epochs`. With `max_steps` and a `recipe`, the data is optional.
        batch_size: Samples in a training batch, for data that nbtrain batches. With several processes, on each.
        eval_batch_size: Samples in an evaluation batch, for data that nbtrain batches. None takes `batch_size`.
        shuffle: Shuffle the training data that nbtrain batches, anew in each epoch.
        drop_last: Leave out an epoch's short last batch, for data that nbtrain batches. Batch norm needs this if that
            batch would have one sample.
        group_by_length: Make each step from samples of similar length, so that there is less padding. It is for data
            that nbtrain batches and shuffles. Every sample is read once beforehand.
        check_finite_data: Refuse arrays that hold NaN or infinity.
        lr: The learning rate of optimizers that nbtrain builds. A dict gives rates by submodule, as in `{"trunk": 1e-5,
            "head": 1e-3}`; its key "" stands for all other parameters. If you give none, it is 5e-5 where weights from
            `from_pretrained` train, and 1 for LBFGS.
        optimizer: A name that `nbtrain.optim.create_optimizer` knows, such as "adamw" or "sgd".
        optimizer_params: The named optimizer's other options, such as `{"betas": (0.9, 0.98)}`.
        weight_decay: None leaves the optimizer's own default.
        lr_scheduler: A name that `nbtrain.optim.create_scheduler` knows, such as "cosine" or "linear_decay". A name
            that you give to `Trainer` as `scheduler=` is this setting.
        lr_scheduler_params: The named schedule's options, such as `{"step_size": 30}`.
        scheduler_after_epoch: True steps the schedule after each epoch, and False after each update. None goes by the
            schedule's kind or length, and refuses one where neither tells.
        warmup_steps: The rate rises linearly over this many updates, before any schedule that counts updates begins.
        grad_clip: The largest norm that all gradients together may have. None or 0 turns clipping off.
        grad_accum_steps: How many batches make one update.
        mixed_precision: Run the forward pass under autocast.
        precision: "bf16" or "fp16". Given as a keyword of `Trainer`, it also turns `mixed_precision` on. If
            `mixed_precision` is on, None takes the weights' dtype if they are half, else bf16 on the CPU and fp16
            elsewhere.
        device: "cpu", "cuda", "cuda:1", "mps" and so on. "auto" takes the accelerator that the model is on, else CUDA,
            else MPS, else the CPU.
        training_seed: Decides shuffling, dropout, augmentation, and the weights of a model that is given as a function.
            None draws it from torch's generator, so `torch.manual_seed` works too.
        recipe: A recipe's name, such as "adversarial". None chooses by the model.
        recipe_params: The named recipe's arguments.
        run_eval: Evaluate at the end of each epoch.
        run_eval_steps: Also evaluate every so many steps.
        eval_batches: Evaluate on only the first so many batches of `eval_data` and of each set in `extra_eval`.
        target_loss: The name of the score that picks the best model, such as "accuracy". None means the loss, unless
            the recipe has its own choice. Without evaluation, the score's mean over a training epoch counts.
        target_mode: "min" or "max": which way the score of `target_loss` is better. "auto" goes by its name.
        save_checkpoints: False turns off periodic checkpoints, the last one and the best model's file.
        save_step: Steps between two checkpoints. None goes by time: from 20 seconds to five minutes, by the model's
            size.
        save_n_checkpoints: How many automatic checkpoints are kept. Those from `save()` always are.
        ignore_attributes: Full names of attributes that are not state, such as "encoder.cache". They are not saved,
            rewound or put back.
        save_all_best: Also keep each earlier best model, as `best_model_<step>`.
        save_frozen: False leaves frozen weights out of files, which then load only onto the same base weights.
        save_on_interrupt: Write a checkpoint when training is interrupted.
        raise_on_interrupt: False makes an interrupted call return, with the status "interrupted", and not raise
            `TrainingInterrupted`.
        checkpoint_suffix: ".pth.tar", or ".pth" for a folder that Coqui Trainer is to continue.
        snapshot_budget_mb: Memory for the snapshots that rewinding needs.
        snapshot_disk_mb: Temporary disk space for snapshots that do not fit in memory. None takes a quarter of what is
            free, up to 20,000.
        keep_past_mb: Room in the run's folder for the states that keep its past in reach after a restart. None takes a
            tenth of what is free, up to 5,000; on a mounted drive, up to 500. 0 keeps none.
        display: "dashboard", "bar" or "none". "auto" shows the panel in a notebook, and a progress bar elsewhere.
        hparams: Values of your own, such as `{"width": 128}`. They are saved with the run, and `compare` gives each a
            column.

    Examples:
        >>> config = TrainerConfig(lr=3e-3, optimizer="adamw", epochs=20)
    """

    output_path: str = "runs"
    run_name: str = "run"
    epochs: int = 10
    batch_size: int = 32
    eval_batch_size: int | None = None
    shuffle: bool = True
    check_finite_data: bool = True
    lr: float | list[float] | dict[str, float] = 1e-3
    optimizer: str | list[str] = "adam"
    optimizer_params: dict | list[dict] = field(default_factory=dict)
    weight_decay: float | list[float] | None = None
    lr_scheduler: str | list[str | None] | None = None
    lr_scheduler_params: dict | list[dict] = field(default_factory=dict)
    scheduler_after_epoch: bool | None = None
    grad_clip: float | list[float] | None = None
    grad_accum_steps: int = 1
    mixed_precision: bool = False
    precision: Literal["bf16", "fp16"] | None = None
    device: str = "auto"
    training_seed: int | None = None
    recipe: str | None = None
    recipe_params: dict = field(default_factory=dict)
    run_eval: bool = True
    run_eval_steps: int | None = None
    target_loss: str | None = None
    target_mode: Literal["auto", "min", "max"] = "auto"
    save_checkpoints: bool = True
    save_step: int | None = None
    save_n_checkpoints: int = 5
    save_all_best: bool = False
    save_on_interrupt: bool = True
    raise_on_interrupt: bool = True
    checkpoint_suffix: Literal[".pth.tar", ".pth"] = ".pth.tar"
    snapshot_budget_mb: float = 256.0
    display: Literal["auto", "dashboard", "bar", "none"] = "auto"
    drop_last: bool = False
    save_frozen: bool = True
    snapshot_disk_mb: float | None = None
    warmup_steps: int = 0
    eval_batches: int | None = None
    hparams: dict = field(default_factory=dict)
    max_steps: int | None = None
    ignore_attributes: list[str] = field(default_factory=list)
    keep_past_mb: float | None = None
    group_by_length: bool = False

    def _check(self) -> None:
        super()._check()
        values = vars(self)
        for name, least in _LEAST.items():
            value = values[name]
            items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
            if not items or not all(item is None or (math.isfinite(item) and item >= least) for item in items):
                raise ConfigError(f"{name} must be a finite number, {least} or more; got {value!r}.")
        for name in _NAMES:
            value = values[name]
            values[name] = [_folded(item) for item in value] if isinstance(value, list) else _folded(value)
        for name in _OPTIONS:
            values[name] = read_numbers(values[name])
            if _has_huge_number(values[name]):
                raise ConfigError(f"{name} holds a whole number that is too large to compute with.")
        values["device"] = self.device.lower()
        if not re.fullmatch(r"auto|[a-z]+(:\d+)?", self.device):
            raise ConfigError(f"device must be 'auto', 'cpu', 'cuda', 'cuda:<n>' or 'mps'; got {self.device!r}.")
        if not self.run_name.strip():
            raise ConfigError("run_name is empty; it starts the name of the run's folder.")

    def _translate(self, data: Mapping[str, Any]) -> Mapping[str, Any]:
        # A run folder's config.json is written for Coqui; values that Coqui cannot take stand under "nbtrain".
        own = data.get("nbtrain")
        merged = {**data, **own} if isinstance(own, dict) else data
        unset = ["optimizer", *_OPTIONS]  # Coqui writes null for these when the model supplies them
        unset += ["lr"] if "dashboard_logger" in data else []  # and its first release turns a list of rates into null
        is_foreign = "noam_schedule" in data or ("nbtrain" in data and "hparams" not in merged)
        names = {name: f"own_{name}" for name in NOT_COQUIS if is_foreign}
        return {names.get(k, k): v for k, v in merged.items() if k != "nbtrain" and not (k in unset and v is None)}


def _has_huge_number(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_huge_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and not is_finite(value)


def _folded(name: str | None) -> str | None:
    return name if name is None or ":" in name else name.strip().lower()


@dataclass
class TrainingArgs(Settings):
    """Coqui's ways to say where a run starts from. In other code, use `Trainer.load` and `Trainer.restore_model`.

    Attributes:
        continue_path: A run folder, or a checkpoint in one, to go on with, as `Trainer.load` does.
        restore_path: A checkpoint whose weights start a new run.
        best_path: A checkpoint whose loss is the best so far.
        config_path: A JSON file of settings.
        rank: This process's number, from a launcher that starts one process for each rank.
        group_id: The name by which such a launcher's processes find each other.

    Examples:
        >>> Trainer(model, train, valid, loss=loss, args=TrainingArgs(restore_path="runs/first"))
    """

    continue_path: str | None = None
    restore_path: str | None = None
    best_path: str | None = None
    config_path: str | None = None
    rank: int = 0
    group_id: str | None = None

    def _check(self) -> None:
        super()._check()
        if self.rank < 0:
            raise ConfigError(f"rank must be 0 or more; got {self.rank}.")

    @classmethod
    def from_command_line(
        cls, argv: Sequence[str] | None = None, *, config_class: type[TrainerConfig] = TrainerConfig
    ) -> tuple["TrainingArgs", TrainerConfig]:
        """Read `--name value` for any field of this class or of `config_class`. Lists and dicts are JSON.

        Examples:
            >>> args, config = TrainingArgs.from_command_line(["--continue_path", "runs/a", "--lr", "1e-4"])
        """
        parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
        kinds = {**annotations(config_class), **annotations(cls)}
        for name, kind in kinds.items():
            flags = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}", f"--coqpit.{name}"])
            is_text = kind in (str, str | None)
            parser.add_argument(
                *flags,
                dest=name,
                type=str if is_text else _json_or_text,
                metavar="VALUE",
                help=describe(kind),
                **({"nargs": "?", "const": True} if kind in (bool, bool | None) else {}),  # type: ignore[arg-type]
            )
        parser.add_argument("--use_ddp", help=argparse.SUPPRESS)  # Coqui's launcher adds it; group_id says as much
        given = {name: value for name, value in vars(parser.parse_args(argv)).items() if name in kinds}
        own = {name: given.pop(name) for name in cls._names() if name in given}
        return cls(**own), config_class(**given)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return None if text == "None" else text
