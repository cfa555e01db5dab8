"""One step: forward, backward, accumulation, precision, clipping, the guard, and the optimizers' updates."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtrain._engine.backward import backward
from nbtrain._engine.explaining import explained
from nbtrain._engine.groups import Group
from nbtrain._engine.losses import Losses, Tally
from nbtrain._engine.metrics import Record, check_names
from nbtrain._engine.outputs import kept_outputs
from nbtrain._engine.run import Run
from nbtrain._errors import ConfigError, NbtrainError, NonFiniteError, some
from nbtrain._nested import frozen
from nbtrain._signals import signals

Window = Sequence[tuple[Any, int]]  # this rank's batches of one step, each with its number of samples


class _Placed:
    """The batches of a step, ready for the model. An accelerator holds one at a time, as accumulation is meant for."""

    def __init__(self, run: Run, window: Window) -> None:
        self._place = run.place
        self.sizes = [samples for _, samples in window]
        self._is_lazy = len(window) > 1 and bool(run.accelerators)
        self._batches = [(run.recipe.format_batch if self._is_lazy else run.prepare)(batch) for batch, _ in window]
        self._current: dict[int, Any] = {}

    def __getitem__(self, number: int) -> Any:
        if self._is_lazy and number not in self._current:
            self._current.clear()
            self._current[number] = self._place(self._batches[number])
        return self._current[number] if self._is_lazy else self._batches[number]


class _EmptyBatch(Exception):
    """A batch of weight 0 has been put through backward, where its loss of NaN may have spoilt the gradients."""


class Step:
    """Makes one update from a window of batches, or leaves the model and optimizers as they were."""

    def __init__(self, run: Run, seed: Callable[[], None], *, weighted: bool) -> None:
        """`weighted`: gradients of several batches are summed. A lone batch is left unscaled, as by hand."""
        self._run, self._seed, self._weighted = run, seed, weighted
        # To read each batch's weight would be to wait for the accelerator. So none is read, and in the rare case that
        # one was 0, the step is made again with reading.
        self._reads_weights = not run.accelerators or run.changes_part_way or run.ranks.size > 1
        self._reset()

    def _reset(self) -> None:
        self._records: list[Record] = []
        self._totals: dict[Group, Any] = {}  # the weight behind each group's gradient
        self._unit: Any = None  # losses are scaled by weight / unit, which stays near 1 for fp16's sake
        self._unread: list[torch.Tensor] = []
        self._suspects: list[tuple[Any, Any, int]] = []  # each pass's losses, weight and batch number
        self.tally = Tally()
        self.norms: dict[Group, float] = {}
        self.batch: Any = None
        self.outputs: Any = None

    def make(self, window: Window) -> None:
        run, scaler = self._run, self._run.precision.scaler
        try:
            self._attempt(window)
        except _EmptyBatch:
            self._reset()
            self._reads_weights = True
            self._attempt(window)
        if scaler is not None and self.norms and not run.recipe._steps_itself:
            scaler.update()
        if run.ranks.size > 1:
            run.ranks.follow_first(run.model.buffers())

    def _attempt(self, window: Window) -> None:
        run, scaler = self._run, self._run.precision.scaler
        backup = _Backup(run) if run.changes_part_way else None
        run.undo.keep()
        try:
            try:
                signals.abandonable = run.ranks.size == 1  # the other ranks would wait for ever
                self._seed()
                self._window = _Placed(run, window)
                self._compute(range(len(window)))
            finally:
                signals.abandonable = False
        except BaseException:
            run.undo.restore()
            if backup is not None:
                backup.restore()
            if scaler is not None and self._unit is not None:
                scaler.update(scaler.get_scale())  # forget that gradients were unscaled
            raise

    def _compute(self, numbers: range) -> None:
        run, groups = self._run, self._run.groups
        for parameter in run.parameters:
            parameter.grad = None
        if run.recipe._steps_itself:
            self._leave_to_model()
        elif not run.alternates:
            self._round(numbers, groups, None)
        else:
            early = numbers[:-1] if run.recipe._interleaved else ()
            for number in early:
                for index in range(len(groups)):
                    self._pass(number, index)
            for index, group in enumerate(groups):
                self._round(numbers[len(early) :], [group], index)

    def _round(self, numbers: range, groups: Sequence[Group], index: int | None) -> None:
        if groups[0].needs_closure:
            self._with_closure(numbers, groups[0], index)
            return
        for number in numbers:
            self._pass(number, index)
        active = self._check_gradients(groups)
        abandonable, signals.abandonable = signals.abandonable, False
        scaler = self._run.precision.scaler
        try:
            for group in active:
                if scaler is not None and not math.isfinite(self.norms[group]):  # else it would only wait to check
                    scaler.step(group.optimizer)
                else:
                    group.step_optimizer()
        except Exception as error:
            if self._run.changes_part_way:
                raise
            raise NbtrainError(
                f"The optimizer's own step failed ({type(error).__name__}: {error}). The weights and its state may be "
                "partly updated: load a checkpoint, or rewind."
            ) from error
        signals.abandonable = abandonable and index is not None and index + 1 < len(self._run.groups)

    def _pass(self, number: int, index: int | None) -> None:
        run = self._run
        if not index:
            self.batch = self.outputs = None  # before the next batch takes memory
        batch, samples = self._window[number], self._window.sizes[number]
        arguments = (batch, run.criterion) if index is None else (batch, run.criterion, index)
        try:
            if run.precision.dtype is None and not run.placer.mixes_dtypes:
                result = run.recipe.train_step(*arguments)
            else:
                with run.computing():
                    result = run.recipe.train_step(*arguments)
        except (ValueError, IndexError) as error:
            if (ours := explained(error, samples)) is None:
                raise
            raise ours from error
        losses = Losses(result, samples, run.groups, index)
        self._note(losses, number, index)
        weight = losses.weight
        if self._weighted and (self._reads_weights or getattr(weight, "is_cpu", True)):
            weight = float(weight)
            if weight == 0:
                return
        elif self._weighted:
            self._unread.append(weight := weight.detach().reshape(()))
        if losses.objectives:
            run.recipe._before_backward(losses.given)
        for count, (loss, groups) in enumerate(losses.objectives, 1):
            self._backward(loss, groups, weight, keep_graph=count < len(losses.objectives))

    def _backward(self, loss: Any, groups: Sequence[Group], weight: Any, *, keep_graph: bool) -> None:
        run = self._run
        if not getattr(loss, "requires_grad", False):
            raise ConfigError(
                "The loss has no gradient: it was computed from no trainable parameter. Check for .item(), "
                ".detach() and frozen parameters."
            )
        inputs = None
        if len(groups) < len(run.groups):  # each group gets the gradient of its own loss only
            inputs = [p for group in groups for p in group.parameters if p.requires_grad]
            if not inputs:
                return
        if self._unit is None:
            self._unit = weight if self._weighted else 1.0
        if self._weighted:
            loss = loss * (weight / self._unit)
        if run.precision.scaler is not None:
            loss = run.precision.scaler.scale(loss)
        backward(loss, inputs, keep_graph=keep_graph)
        for group in groups:
            self._totals[group] = self._totals[group] + weight if group in self._totals else weight

    def _note(self, losses: Losses, number: int, index: int | None) -> None:
        run, batch, samples = self._run, self._window[number], self._window.sizes[number]
        self._records.append((losses.values, losses.weight))
        self._suspects.append((losses.values, losses.weight, number))
        if index and self.outputs is not None:
            return
        self.batch, self.outputs = batch, kept_outputs(losses.outputs)
        if run.metrics.names and not index:
            outputs, targets = run.metric_inputs(batch, self.outputs)
            records = run.metrics.averaged(outputs, targets, samples, run.criterion)
            if run.metrics.objects:
                run.metrics.reset()
                run.metrics.update(outputs, targets)
                records.append((run.metrics.compute(of_one_batch=True), samples))
            check_names([self._records[-1], *records])
            self._records += records

    def _check_gradients(self, groups: Sequence[Group]) -> list[Group]:
        """Finish these groups' gradients, and return the groups that are to be updated."""
        run, scaler = self._run, self._run.precision.scaler
        if self._weighted:
            self._average(groups)
        groups = [group for group in groups if group in self._totals]
        if scaler is not None:
            if groups and self._unit is None:  # a rank without a batch has not set its scaler up
                scaler.scale(torch.ones((), device=run.device))
            groups = [group for group in groups if any(p.grad is not None for p in group.parameters)]
            for group in groups:
                scaler.unscale_(group.optimizer)
        run.recipe._before_clipping()
        norms = list(map(Group.gradient_norm, groups))
        numbers = self.tally.add(self._records, *norms, *map(self._totals.get, groups), *self._unread)
        if not all(numbers[2 * len(groups) :]):
            raise _EmptyBatch
        self._records = []
        self._check_losses(groups)
        active = []
        for number, group in enumerate(groups):
            self.norms[group] = norm = numbers[number]
            if not numbers[len(groups) + number]:
                continue
            if not math.isfinite(norm):
                if scaler is None:  # under fp16 this is an overflow: the scaler skips the update and scales less
                    raise self._non_finite(self._bad_gradients(group, norm), self.batch)
            elif group.clip and norm:
                group.clip_gradients(norms[number])  # type: ignore[arg-type]
            active.append(group)
        return active

    def _average(self, groups: Sequence[Group]) -> None:
        """Turn the sums of gradients into weighted means, over all ranks."""
        ranks = self._run.ranks
        totals = [self._totals.get(group, 0.0) for group in groups]
        if ranks.size > 1:
            own = Tally()
            own.add(self._records)
            layouts = [[None if p.grad is None else p.grad.is_sparse for p in group.parameters] for group in groups]
            everyone = ranks.gather((own, totals, layouts))
            self.tally.merged([self.tally, *(entry[0] for entry in everyone)])
            self._records = []
            totals = [sum(entry[1][number] for entry in everyone) for number in range(len(groups))]
            self._totals.update({group: total for group, total in zip(groups, totals, strict=True) if total})
        for group, total in zip(groups, totals, strict=True):
            if self._unit is not None and (isinstance(total, torch.Tensor) or total):
                factor = self._unit / total
                for gradient in (p.grad for p in group.parameters if p.grad is not None):
                    gradient.mul_(factor.to(gradient.device) if isinstance(factor, torch.Tensor) else factor)
        if ranks.size > 1:
            self._sum_over_ranks(groups, [entry[2] for entry in everyone])

    def _sum_over_ranks(self, groups: Sequence[Group], layouts: list[Any]) -> None:
        gradients, sparse = [], []
        for number, group in enumerate(groups):
            for parameter, *kinds in zip(group.parameters, *(layout[number] for layout in layouts), strict=True):
                if any(kind is not None for kind in kinds):
                    parameter.grad = (
                        torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                    )
                    gradients.append(parameter.grad)
                    sparse += [parameter] * any(kinds)
        self._run.ranks.sum(gradients)
        for parameter in sparse:
            parameter.grad = parameter.grad.to_sparse(1)

    def _check_losses(self, groups: Sequence[Group]) -> None:
        sums = self.tally.sums
        keys = [group.loss_key for group in groups if group.loss_key in sums] or ["loss"]
        for key in keys:
            if not math.isfinite(sums.get(key, 0.0)):
                bad = [n for values, w, n in self._suspects if float(w) and not math.isfinite(values.get(key, 0.0))]
                raise self._non_finite(f"The {key} is {sums[key]}", self._window[bad[0]] if bad else self.batch)

    def _bad_gradients(self, group: Group, norm: float) -> str:
        own = {id(p) for p in group.parameters if p.grad is not None and not p.grad.to_dense().isfinite().all()}
        names = [name for name, parameter in self._run.model.named_parameters() if id(parameter) in own]
        return f"The gradient of {some(names, 4)} is not finite" if names else f"The gradient norm is {norm}"

    def _non_finite(self, what: str, batch: Any) -> NonFiniteError:
        step = self._run.progress.step + 1
        return NonFiniteError(
            f"{what} at step {step}, so the update was not made. This error's .batch is the batch. Pass over it with "
            "trainer.skip_batch(), or trainer.rewind(step) and trainer.set(lr=...) to go on at a lower rate.",
            step,
            batch,
        )

    def _with_closure(self, numbers: range, group: Group, index: int | None) -> None:
        """The optimizer evaluates the loss several times. Each sees the same dropout, and the first is reported."""
        reports: list[tuple[Tally, dict[Group, float], Any]] = []

        def closure() -> torch.Tensor:
            if reports:
                self.tally, self.norms = Tally(), {}
                self._run.undo.restore_forward_state()
            self._totals.pop(group, None)
            group.optimizer.zero_grad()
            self._seed()
            for number in numbers:
                self._pass(number, index)
            self._check_gradients([group])
            reports.append((self.tally, self.norms, self.outputs))
            values = self.tally.means([group])
            return torch.tensor(values.get(group.loss_key, values["loss"]), dtype=torch.float64)

        group.optimizer.step(closure)
        if reports:
            self.tally, self.norms, self.outputs = reports[0]

    def _leave_to_model(self) -> None:
        """A Coqui model's `optimize` steps the optimizers itself, so it can only be checked afterwards."""
        run, batch, samples = self._run, self._window[0], self._window.sizes[0]
        signals.abandonable = False
        with run.computing():
            result = run.recipe._optimize(batch, run.precision.scaler)
        self._note(Losses(result, samples, (), None), 0, None)
        largest = self.tally.add(self._records, torch.nn.utils.get_total_norm(run.parameters, math.inf))[0]
        for name, total in self.tally.sums.items():
            if "loss" in name and not math.isfinite(total):
                raise self._non_finite(f"The {name} is {total}", batch)
        if not math.isfinite(largest):
            raise self._non_finite("The model's optimize left weights that are not finite", batch)


class _Backup:
    """Weights and optimizer state, for updates that change them before the step is known to be good."""

    def __init__(self, run: Run) -> None:
        last_is_safe = not (run.recipe._steps_itself or run.groups[-1].needs_closure)
        self._groups = run.groups[:-1] if last_is_safe else run.groups
        self._weights = [(p, p.detach().clone()) for group in self._groups for p in group.parameters]
        self._states = [frozen(group.optimizer.state_dict(), on_cpu=False) for group in self._groups]

    def restore(self) -> None:
        with torch.no_grad():
            for parameter, before in self._weights:
                parameter.copy_(before)
        for group, state in zip(self._groups, self._states, strict=True):
            group.optimizer.load_state_dict(state)
