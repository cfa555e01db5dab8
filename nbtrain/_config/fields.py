"""`TrainerConfig` and `TrainingArgs`. Coqpit cannot read postponed annotations, so this module has none."""

import argparse
import inspect
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from nbtrain._config.settings import Settings
from nbtrain._config.values import annotations, describe, read_numbers
from nbtrain._errors import ConfigError

_LEAST = {
    "epochs": 0,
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
    "warmup_steps": 0,
    "eval_batches": 1,
}
LIVE = ("lr", "weight_decay", "grad_clip")  # the settings that `Trainer.set` edits
# Programs and files from before these were settings may use the names for something of their own.
LATER = ("warmup_steps", "eval_batches", "hparams")
_NAMES = ("optimizer", "lr_scheduler", "recipe")
_OPTIONS = ("optimizer_params", "lr_scheduler_params", "recipe_params")


@dataclass
class TrainerConfig(Settings):
    """The settings of a run. Any of them can also be given to `Trainer` as a keyword.

    Subclass it to keep your own settings with the run. Where a field takes a list, the list has one value for
    each optimizer. docs/trainer.md describes every field.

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

    @classmethod
    def _redeclared(cls) -> set[str]:
        subclasses = cls.__mro__[: cls.__mro__.index(TrainerConfig)]
        return {name for name in LATER for kind in subclasses if name in inspect.get_annotations(kind)}

    def _unread_in(self, data: Mapping[str, Any]) -> set[str]:
        is_mozillas, is_of_first_release = "noam_schedule" in data, "nbtrain" in data and "hparams" not in data
        return {name for name in LATER if name in data and (is_mozillas or is_of_first_release)}

    def _check(self) -> None:
        super()._check()
        values = vars(self)
        for name, least in _LEAST.items():
            value = None if name in self._unread else values[name]
            items = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
            if not items or not all(item is None or (math.isfinite(item) and item >= least) for item in items):
                raise ConfigError(f"{name} must be a finite number, {least} or more; got {value!r}.")
        for name in _NAMES:
            value = values[name]
            values[name] = [_folded(item) for item in value] if isinstance(value, list) else _folded(value)
        for name in _OPTIONS:
            values[name] = read_numbers(values[name])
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
        unset += ["lr"] * ("dashboard_logger" in data)  # and its first release turns a list of rates into null
        return {k: v for k, v in merged.items() if k != "nbtrain" and not (k in unset and v is None)}


def _folded(name: str | None) -> str | None:
    return name if name is None or ":" in name else name.strip().lower()


@dataclass
class TrainingArgs(Settings):
    """Where a run starts from.

    continue_path: a run folder, or a checkpoint in one, to go on with in that same folder.
    restore_path: a checkpoint whose weights start a new run.
    best_path: a checkpoint whose loss is the best so far.
    config_path: a JSON file of settings.
    rank, group_id: set by launchers that start one process for each rank.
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
