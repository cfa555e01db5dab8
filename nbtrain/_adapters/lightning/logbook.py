"""A module's `self.log`: which values are recorded at once, and which are reduced over an epoch or a pass."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nbtrain._adapters.lightning import logs
from nbtrain._adapters.lightning.memory import ModuleMemory
from nbtrain._errors import ConfigError
from nbtrain._nested import sketch
from nbtrain.data._sources import count_samples

Gather = Callable[[Any], list[Any]]


class Logbook:
    def __init__(self, module: nn.Module, memory: ModuleMemory) -> None:
        self._module, self._memory = module, memory
        self._batch: Any = None  # the one under way, which a value counts for
        self._of_pass: logs.Totals = {}
        self.of_batch: dict[str, Any] = {}

    def begin_batch(self, batch: Any) -> None:
        self._batch, self.of_batch = batch, {}

    def leave_batch(self) -> None:
        self._batch = None

    def log(
        self,
        recipe: Any,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: Any = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        *,
        batch_size: int | None = None,
        **others: Any,
    ) -> None:
        """After `recipe`, the arguments are Lightning's."""
        if isinstance(value, Mapping) or (torch.is_tensor(value) and value.numel() != 1):
            raise ConfigError(f"self.log({name!r}, ...) needs one number or a metric; got {sketch(value)}.")
        self.of_batch[name], is_in_batch = value, self._batch is not None
        samples = batch_size or (count_samples(self._batch) if is_in_batch else 1)
        if recipe.phase != "train":
            logs.add(self._of_pass, name, value, reduce_fx, samples, self._module)
            return
        is_by_step, totals = is_in_batch and on_step is not False, self._memory.totals
        if is_in_batch and on_epoch:
            logs.add(totals, name + ("_epoch" if is_by_step else ""), value, reduce_fx, samples, self._module)
        elif logs.is_metric(value):
            logs.add(totals, f"{logs.UNRECORDED}{name}", value, reduce_fx, samples, self._module)
        if logs.is_metric(value) and (is_by_step or not is_in_batch):
            value = value._forward_cache if is_by_step else value.compute()
        if (is_by_step or not is_in_batch) and value is not None:
            self._record(recipe.trainer, name, value)

    def _record(self, trainer: Any, name: str, value: Any) -> None:
        self._memory.latest[name] = value.detach().clone() if torch.is_tensor(value) else float(value)
        try:
            trainer.log(name, value)
        except ConfigError:  # nbtrain records that name itself
            trainer.log(f"logged_{name}", value)

    def end_epoch(self, trainer: Any, gather: Gather, call_hook: Callable[[], object]) -> None:
        """The module's hook sees the epoch's values, and its metrics before they are reset."""
        memory, self._batch = self._memory, None
        undo = memory.mark()
        try:
            for name, value in logs.reduced(memory.totals, self._module, gather).items():
                self._record(trainer, name, value)
                memory.latest[name.removesuffix("_epoch")] = value
            call_hook()
            logs.reset(memory.totals, self._module)
        except BaseException:
            undo()
            raise

    def begin_pass(self) -> None:
        self._of_pass, self._batch = {}, None

    def end_pass(self, gather: Gather, call_hook: Callable[[], object]) -> dict[str, float]:
        """The values of the pass's batches, and those that the module's hook logs after it has seen them."""
        self._batch = None
        scores = logs.reduced(self._of_pass, self._module, gather)
        self._memory.latest |= scores
        of_batches, self._of_pass = self._of_pass, {}
        call_hook()
        scores |= logs.reduced(self._of_pass, self._module, gather)
        self._memory.latest |= scores
        logs.reset(of_batches | self._of_pass, self._module)
        return scores

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """Within a pass: what the block logs, and what it does to the module and its metrics, is undone."""
        undo, totals, self._of_pass = self._memory.mark(), self._of_pass, {}
        try:
            yield
        finally:
            undo()
            self._of_pass = totals
