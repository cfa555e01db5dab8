"""One update: forward, backward, accumulation, precision, clipping, the guard, and the optimizers' steps."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtrain._errors import ConfigError, NbtrainError, NonFiniteError, some
from nbtrain._hardware.devices import Hardware
from nbtrain._signals import signals
from nbtrain._step import averaging
from nbtrain._step.explaining import explained, explained_in_backward
from nbtrain._step.groups import Group, alternate
from nbtrain._step.losses import Losses, Tally
from nbtrain._step.metrics import Record, check_names
from nbtrain._step.objective import Objective
from nbtrain._step.outputs import kept_outputs
from nbtrain._step.shortcuts import backward

Window = Sequence[tuple[Any, int]]  # this rank's batches of one step, each with its number of samples

# Makes a pass in the update's place. It is given the batch's number, the batch, the optimizer's index, and the pass.
Observer = Callable[[int, Any, int | None, Callable[[], Any]], Any]


class EmptyBatch(Exception):
    """A batch of weight 0 has been put through backward, where its loss of NaN may have spoilt the gradients."""


class _Batches:
    """The batches of a step, ready for the model. An accelerator holds one at a time, as accumulation is meant for."""

    def __init__(self, objective: Objective, window: Window, *, one_at_a_time: bool) -> None:
        self.sizes = [samples for _, samples in window]
        self._place = objective.place if one_at_a_time else None
        prepare = objective.recipe.format_batch if one_at_a_time else objective.prepare
        self._batches = [prepare(batch) for batch, _ in window]
        self._placed: dict[int, Any] = {}

    def __getitem__(self, number: int) -> Any:
        if self._place is None:
            return self._batches[number]
        if number not in self._placed:
            self._placed.clear()
            self._placed[number] = self._place(self._batches[number])
        return self._placed[number]


class Update:
    """One attempt at a step. Afterwards it has a `tally`, gradient `norms`, and its last batch's outputs."""

    def __init__(
        self, objective: Objective, groups: Sequence[Group], hardware: Hardware, number: int, *, reads_weights: bool
    ) -> None:
        self._objective, self._groups, self._hardware = objective, groups, hardware
        self._number, self._reads_weights = number, reads_weights
        self._records: list[Record] = []  # values that are not in the tally yet, since reading them means waiting
        self._passes: list[tuple[Any, Any, int]] = []  # each pass's losses, weight and batch number
        self._unread_weights: list[torch.Tensor] = []
        self._totals: dict[Group, Any] = {}  # the weight behind each group's gradient
        self._unit: Any = None  # losses are scaled by weight / unit, which stays near 1 for fp16's sake
        self.tally = Tally()
        self.norms: dict[Group, float] = {}
        self.batch: Any = None
        self.outputs: Any = None
        self.observer: Observer | None = None
        self.exchange: averaging.Exchange | None = None  # with other ranks
        self.spared: Sequence[Group] = ()  # their optimizers do not step

    @property
    def has_gradients(self) -> bool:
        return self._unit is not None

    def make(
        self,
        window: Window,
        before_update: Callable[[], None],
        seed: Callable[[], None],
        start_pass_again: Callable[[], None],
        *,
        is_backed_up: bool,
    ) -> None:
        objective, groups, numbers = self._objective, self._groups, range(len(window))
        self._before_update, self._is_backed_up = before_update, is_backed_up
        # A lone batch's loss is left unscaled, as in a hand-written loop.
        self._is_weighted = len(window) > 1 or self._hardware.ranks.size > 1
        self._batches = _Batches(objective, window, one_at_a_time=len(window) > 1 and bool(self._hardware.accelerators))
        if objective.conventions.steps_own_optimizers:
            self._leave_to_model()
            return
        turns: Any = [(groups, None)]
        if alternate(objective.recipe, groups):
            turns = [([group], index) for index, group in enumerate(groups)]
            if objective.conventions.alternates_within_batches:
                for number in numbers[:-1]:
                    for index in range(len(groups)):
                        self._pass(number, index)
                numbers = numbers[-1:]
        for some_groups, index in turns:
            if some_groups[0].needs_closure:
                self._with_closure(numbers, some_groups[0], index, seed, start_pass_again)
            else:
                for number in numbers:
                    self._pass(number, index)
                self._step_optimizers(self._finish_gradients(some_groups), index)

    def _pass(self, number: int, index: int | None) -> None:
        """Forward and backward for one batch: for all groups, or for the group `index` when they alternate."""
        objective = self._objective
        if not index:
            self.batch = self.outputs = None  # before the next batch takes memory
        objective.conventions.batch_number = number
        batch, samples = self._batches[number], self._batches.sizes[number]
        arguments = (batch, objective.criterion) if index is None else (batch, objective.criterion, index)
        try:
            with objective.forward_context():
                if self.observer is None:
                    result = objective.recipe.train_step(*arguments)
                else:
                    result = self.observer(number, batch, index, lambda: objective.recipe.train_step(*arguments))
        except (ValueError, IndexError) as error:
            if (ours := explained(error, samples)) is None:
                raise
            raise ours from error
        losses = Losses(result, samples, self._groups, index)
        self._record(losses, number, index)
        weight = losses.weight
        if self._is_weighted and (self._reads_weights or getattr(weight, "is_cpu", True)):
            weight = float(weight)
            if weight == 0:
                return
        elif self._is_weighted:
            self._unread_weights.append(weight := weight.detach().reshape(()))
        if losses.objectives:
            objective.conventions.before_backward(losses.given)
        for count, (loss, groups) in enumerate(losses.objectives, 1):
            is_last = number + 1 == len(self._batches.sizes)
            self._backward(loss, groups, weight, keep_graph=count < len(losses.objectives), is_last=is_last)
            objective.conventions.after_backward()

    def _backward(self, loss: Any, groups: Sequence[Group], weight: Any, *, keep_graph: bool, is_last: bool) -> None:
        if not getattr(loss, "requires_grad", False):
            raise ConfigError(
                "The loss has no gradient: it was computed from no trainable parameter. Check for .item(), "
                ".detach() and frozen parameters."
            )
        inputs = None
        if len(groups) < len(self._groups):  # each group gets the gradient of its own loss only
            inputs = [p for group in groups for p in group.parameters if p.requires_grad]
            if not inputs:
                return
        if self._unit is None:
            self._unit = weight if self._is_weighted else 1.0
        if self._is_weighted:
            loss = loss * (weight / self._unit)
        if (scaler := self._objective.precision.scaler) is not None:
            loss = scaler.scale(loss)
        for group in groups:
            self._totals[group] = self._totals[group] + weight if group in self._totals else weight
        try:
            self._propagate(loss, inputs, groups, keep_graph=keep_graph, is_last=is_last)
        except RuntimeError as error:
            if (ours := explained_in_backward(error)) is None:
                raise
            raise ours from error

    def _propagate(self, loss: Any, inputs: Any, groups: Sequence[Group], *, keep_graph: bool, is_last: bool) -> None:
        if is_last and self.exchange is not None:
            is_plain = len(self._batches.sizes) == 1 and self._objective.precision.scaler is None
            if self.exchange.last_backward(loss, self._totals[groups[0]], self._unit, may_scale_loss=is_plain):
                return
        backward(loss, inputs, keep_graph=keep_graph)

    def _record(self, losses: Losses, number: int, index: int | None) -> None:
        objective, metrics = self._objective, self._objective.metrics
        self._records.append((losses.values, losses.weight))
        self._passes.append((losses.values, losses.weight, number))
        if index and self.outputs is not None:
            return
        self.batch, self.outputs = self._batches[number], kept_outputs(losses.outputs)
        if metrics.names and not index:
            outputs, targets = objective.metric_inputs(self.batch, self.outputs)
            records = metrics.of_one_batch(outputs, targets, self._batches.sizes[number], objective.criterion)
            check_names([self._records[-1], *records])
            self._records += records

    def _finish_gradients(self, groups: Sequence[Group]) -> list[Group]:
        """Average, unscale, check and clip these groups' gradients. Returns the groups that are to be updated."""
        scaler = self._objective.precision.scaler
        if self._is_weighted:
            self._average(groups)
        groups = [group for group in groups if group in self._totals]
        if scaler is not None:
            if groups and self._unit is None:  # a rank without a batch has not set its scaler up
                scaler.scale(torch.ones((), device=self._hardware.device))
            groups = [group for group in groups if any(p.grad is not None for p in group.parameters)]
            for group in groups:
                scaler.unscale_(group.optimizer)
        self._objective.conventions.before_clipping()
        norms = list(map(Group.gradient_norm, groups))
        numbers = self.tally.add(self._records, *norms, *map(self._totals.get, groups), *self._unread_weights)
        if not all(numbers[2 * len(groups) :]):
            raise EmptyBatch
        self._records = []
        self._check_losses(groups)
        active, has_overflowed = [], False
        for number, group in enumerate(groups):
            self.norms[group] = norm = numbers[number]
            if not numbers[len(groups) + number]:
                continue
            if not math.isfinite(norm):
                if scaler is None:
                    raise self._non_finite(self._describe_gradients(group, norm), self.batch)
                has_overflowed = True  # under fp16 the scaler skips the update, and scales less
            elif group.clip and norm:
                group.clip_gradients(norms[number])  # type: ignore[arg-type]
            active.append(group)
        if active and not has_overflowed:
            self._before_update()
        return active

    def _average(self, groups: Sequence[Group]) -> None:
        totals = [self._totals.get(group, 0.0) for group in groups]
        if self.exchange is None:
            for group, total in zip(groups, totals, strict=True):
                if self._unit is not None and (isinstance(total, torch.Tensor) or total):
                    averaging.scale_gradients(group, self._unit / total)
            return
        own = Tally()
        own.add(self._records)
        tallies, totals = self.exchange.finish(groups, own, totals, self._unit)
        self.tally.merged([self.tally, *tallies])
        self._records = []
        self._totals.update({group: total for group, total in zip(groups, totals, strict=True) if total})

    def _step_optimizers(self, groups: Sequence[Group], index: int | None) -> None:
        was_abandonable, signals.abandonable = signals.abandonable, False
        scaler = self._objective.precision.scaler
        try:
            for group in groups:
                if group in self.spared:
                    continue
                if scaler is not None and not math.isfinite(self.norms[group]):  # else it would only wait to check
                    scaler.step(group.optimizer)
                else:
                    group.step_optimizer()
        except Exception as error:
            if self._is_backed_up:
                raise
            raise NbtrainError(
                f"The optimizer's own step failed ({type(error).__name__}: {error}). The weights and its state may be "
                "partly updated: load a checkpoint, or rewind."
            ) from error
        signals.abandonable = was_abandonable and index is not None and index + 1 < len(self._groups)

    def _check_losses(self, groups: Sequence[Group]) -> None:
        sums = self.tally.sums
        for key in [group.loss_key for group in groups if group.loss_key in sums] or ["loss"]:
            if not math.isfinite(sums.get(key, 0.0)):
                bad = [n for values, w, n in self._passes if float(w) and not math.isfinite(values.get(key, 0.0))]
                raise self._non_finite(f"The {key} is {sums[key]}", self._batches[bad[0]] if bad else self.batch)

    def _describe_gradients(self, group: Group, norm: float) -> str:
        bad = {p for p in group.parameters if p.grad is not None and not p.grad.to_dense().isfinite().all()}
        names = [name for name, parameter in self._objective.model.named_parameters() if parameter in bad]
        return f"The gradient of {some(names, 4)} is not finite" if names else f"The gradient norm is {norm}"

    def _non_finite(self, what: str, batch: Any) -> NonFiniteError:
        return NonFiniteError(f"{what} at step {self._number}, so the update was not made.", self._number, batch)

    def _with_closure(
        self, numbers: range, group: Group, index: int | None, seed: Callable[[], None], start_again: Callable[[], None]
    ) -> None:
        """The optimizer evaluates the loss several times. Each sees the same dropout, and the first is reported."""
        reports: list[tuple[Tally, dict[Group, float], Any]] = []

        def closure() -> torch.Tensor:
            if reports:
                self.tally, self.norms = Tally(), {}
            (start_again if reports else seed)()
            self._totals.pop(group, None)
            group.optimizer.zero_grad()
            for number in numbers:
                self._pass(number, index)
            self._finish_gradients([group])
            reports.append((self.tally, self.norms, self.outputs))
            values = self.tally.means([group])
            return torch.tensor(values.get(group.loss_key, values["loss"]), dtype=torch.float64)

        group.optimizer.step(closure)
        if reports:
            self.tally, self.norms, self.outputs = reports[0]

    def _leave_to_model(self) -> None:
        """The model steps the optimizers itself, so the update can only be checked afterwards."""
        objective, batch = self._objective, self._batches[0]
        signals.abandonable, objective.conventions.batch_number = False, 0
        with objective.forward_context():
            result = objective.conventions.optimize(batch, objective.precision.scaler)
        self._record(Losses(result, self._batches.sizes[0], (), None), 0, None)
        largest = self.tally.add(self._records, torch.nn.utils.get_total_norm(objective.model.parameters(), math.inf))[
            0
        ]
        for name, total in self.tally.sums.items():
            if "loss" in name and not math.isfinite(total):
                raise self._non_finite(f"The {name} is {total}", batch)
        if not math.isfinite(largest):
            raise self._non_finite("The model's optimize left weights that are not finite", batch)
