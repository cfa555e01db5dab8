"""Score the model, or collect its outputs, and leave the run exactly as it was."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from nbtrain._compat.huggingface import is_transformer
from nbtrain._errors import DatasetError
from nbtrain._hardware.devices import Hardware
from nbtrain._hardware.ranks import staying
from nbtrain._internals import forward_hooks_of
from nbtrain._metrics import Measured, check_names
from nbtrain._metrics.outputs import in_order, is_ambiguous, joined, on_cpu
from nbtrain._metrics.whole_set import WholeSet
from nbtrain._nested import is_torchs_loss, map_tensors, rows_of, tensors_in
from nbtrain._seeding import derive, seed_all
from nbtrain._signals import abandonable
from nbtrain._step import switching
from nbtrain._step.counting import Counting
from nbtrain._step.explaining import explained, release_last_failure
from nbtrain._step.groups import Group, alternate
from nbtrain._step.losses import Losses, Tally
from nbtrain._step.modes import in_eval_mode
from nbtrain._step.objective import Objective
from nbtrain.data._sources import Source
from nbtrain.recipes._base import users_step
from nbtrain.recipes._weighing import as_module

_HOOKING = ("torch.", "transformers.", "peft.", "nbtrain.")  # their hooks keep nothing from batch to batch
Batches = Generator[tuple[int, Any, int], None, None]
BeforeBatch = Callable[[], None]  # lets the caller show progress, or end the pass by raising


class Evaluator:
    def __init__(
        self,
        objective: Objective,
        groups: Sequence[Group],
        hardware: Hardware,
        seed: int,
        averages: Sequence[switching.Average] = (),
    ) -> None:
        self._objective, self._groups, self._hardware, self._seed = objective, groups, hardware, seed
        self._averages = averages
        self.passed_over = 0  # batches that have given None so far
        self._is_counting = False  # in this evaluation, the loss has so far been torch's cross-entropy

    @contextlib.contextmanager
    def undisturbed(self, *, may_remember: bool = False) -> Iterator[None]:
        """Eval mode without gradients. What the block does to the model is undone, as `Preserver.preserved` says."""
        release_last_failure()
        with (
            switching.for_evaluation(self._groups),
            switching.applied(self._averages),
            self._objective.preserver().preserved(may_remember=may_remember),
            in_eval_mode(self._objective.modules()),
            torch.no_grad(),
        ):
            yield

    @contextlib.contextmanager
    def as_scored(self) -> Iterator[None]:
        """Eval mode and any averaged weights, for hooks. What the block does to buffers or the recipe stays."""
        modules = self._objective.modules()
        with switching.for_evaluation(self._groups), switching.applied(self._averages), in_eval_mode(modules):
            yield

    @contextlib.contextmanager
    def one_pass(
        self,
        source: Source,
        before_batch: BeforeBatch,
        *,
        sharded: bool,
        phase: str = "validation",
        most: int | None = None,
        seed: int | None = None,
        may_remember: bool = False,
    ) -> Iterator[Batches]:
        """An undisturbed pass, the same each time. It gives each batch's number, the prepared batch and its size."""
        batches = self._batches(
            source, before_batch, sharded, most, self._seed if seed is None else derive(seed, "own"), phase
        )
        with self.undisturbed(may_remember=may_remember), contextlib.closing(batches) as each:
            try:
                seed_all(derive(self._seed, "eval"), -1, self._hardware.accelerators)
                abandonable(self._objective.conventions.begin_pass, phase)
                yield each
            finally:
                self._objective.conventions.leave_pass()

    def _batches(
        self, source: Source, before_batch: BeforeBatch, sharded: bool, most: int | None, seed: int, phase: str
    ) -> Batches:
        hardware, (rank, size) = self._hardware, self._hardware.ranks.sharing if sharded else (0, 1)
        if source.is_own and size == 1:
            raise DatasetError(
                "Each rank has its own share of this data, so one rank cannot go through all of it. Pass this call "
                "data that is whole."
            )
        index, stride = (0, 1) if source.is_own else (rank, size)
        most = most and -(-most // size) if source.is_own else most
        source.seed, source.stride = derive(seed, "eval data"), stride
        state, stream = source.state_at(0, 0), derive(seed, "eval")
        try:
            while most is None or index < most:
                before_batch()
                source.visit(0, index)
                if not source.has(0, index):
                    return
                batch, samples = source.read(0, index)
                seed_all(stream, index * size + rank if source.is_own else index, hardware.accelerators)
                self._objective.conventions.batch_number = index // stride
                if batch is not None:
                    yield index, self._objective.prepare(source.pinned(batch, hardware.device)), samples
                elif phase == "predict":
                    raise DatasetError(f"Batch {index} of the data is None, so predict has no result for its samples.")
                self.passed_over += batch is None
                index += stride
        finally:
            source.restore(0, 0, state)

    def _forward(self, method: Callable[..., Any], *arguments: Any, context: Any = None) -> Any:
        with context or self._objective.forward_context((method, *arguments[2:])):
            try:
                return abandonable(method, *arguments)
            except Exception as error:
                if not (isinstance(error, RuntimeError) and "does not require grad" in str(error)):
                    ours = explained(error, 0)
                    if self._objective.lockstep is not None:  # the other ranks may be waiting inside the pass
                        staying(ours or error)
                    if ours is None:
                        raise
                    raise ours from error
            with torch.enable_grad():  # the model takes a gradient of its own, as a gradient penalty does
                return map_tensors(torch.Tensor.detach, abandonable(method, *arguments))

    def score_batch(self, batch: Any, samples: int) -> list[Losses]:
        """The result of the recipe's `eval_step`; for alternating optimizers, one for each."""
        objective, groups = self._objective, self._groups
        objective.lead("eval_step", batch)
        if objective.conventions.steps_own_optimizers or not alternate(objective.recipe, groups):
            return [Losses(self._forward(objective.recipe.eval_step, batch, objective.criterion), samples, (), None)]
        return [
            Losses(self._forward(objective.recipe.eval_step, batch, objective.criterion, index), samples, groups, index)
            for index in range(len(groups))
        ]

    def evaluate(
        self,
        source: Source,
        before_batch: BeforeBatch,
        logged: list[tuple[str, Any]],
        most: int | None,
        *,
        averages_functions: bool = False,
        may_remember: bool = False,
    ) -> dict[str, float]:
        """Every loss and metric over the source, and the mean of the values that a batch adds to `logged`."""
        objective, metrics, ranks = self._objective, self._objective.metrics, self._hardware.ranks
        tally, for_objects, is_shared = Tally(), list[Any](), ranks.sharing[1] > 1
        whole = WholeSet({} if averages_functions else metrics.functions, ranks, self._hardware.device)
        metrics.reset()
        if most is None and not (metrics.functions or metrics.objects):  # those may rely on the samples' order
            source = self._by_length(source, is_shared=True)[0]
        self._is_counting = self._may_count()
        with self.one_pass(source, before_batch, sharded=True, most=most, may_remember=may_remember) as each:
            with ranks.together():
                for number, batch, samples in each:
                    if (measured := self._count_in(tally, batch, samples, logged, averages_functions)) is None:
                        continue
                    if metrics.functions and not averages_functions:
                        whole.add(number, measured.outputs, measured.targets, samples)
                    if not is_shared:
                        metrics.update(measured)
                    elif metrics.objects:
                        for_objects.append(map_tensors(torch.Tensor.cpu, measured))
                    del measured  # before the next batch takes memory
                objective.wait()
            if is_shared:
                tallies, batches = zip(*ranks.gather((tally, for_objects)), strict=True)
                tally.merged(tallies)
                for one in (one for of_one_rank in batches for one in of_one_rank):
                    metrics.update(map_tensors(lambda tensor: tensor.to(self._hardware.device), one))
            if not tally.sums:
                raise DatasetError("The evaluation gave no losses: there were no batches, or eval_step returned None.")
            of_functions = whole.compute() if metrics.functions and not averages_functions else {}
            check_names([(tally.sums, 0), (of_functions, 0)])
            tally.add([(of_functions, 1), (metrics.compute(), 1)])
            last = abandonable(objective.conventions.end_pass)
            tally.add([({name: value for name, value in last.items() if name not in tally.sums}, 1)])
        return tally.means(self._groups)

    def _by_length(self, source: Source, *, is_shared: bool) -> tuple[Source, torch.Tensor | None]:
        """The samples in order of length with their rows, unless a hook of the user's may be collecting features."""
        if not source.may_be_sorted:
            return source, None
        hooks = (hook for module in self._objective.model.modules() for hook in forward_hooks_of(module))
        is_watched = not all(str(getattr(hook, "__module__", "")).startswith(_HOOKING) for hook in hooks)
        if self._hardware.ranks.any(is_watched) if is_shared else is_watched:
            return source, None
        return source.by_length() or (source, None)

    def _may_count(self) -> bool:
        """Whether the loss comes from code of the user's, which may leave targets out without saying so."""
        objective = self._objective
        is_known = (
            objective.criterion is None and users_step(objective.recipe) is None and is_transformer(objective.model)
        )
        is_known |= is_torchs_loss(as_module(objective.criterion)) and users_step(objective.recipe) is None
        return not (is_known or objective.keeps_old_rules)

    def _count_in(
        self, tally: Tally, batch: Any, samples: int, logged: list[tuple[str, Any]], averages_functions: bool
    ) -> Measured | None:
        """Add a batch's losses and the metrics that are means. Returns what any other metrics need."""
        objective, metrics, measured = self._objective, self._objective.metrics, None
        counting = Counting() if self._is_counting else None
        with counting or contextlib.nullcontext():
            results = self.score_batch(batch, samples)
        others = [(dict(logged), samples)]
        logged.clear()
        if results[0].is_passed:
            self.passed_over += 1
            return None
        if counting is not None:
            results[0].count_by(counted := counting.counted_in(results[0].given.get("loss")))
            self._is_counting = counted is not None and "weight" not in results[0].given
        if metrics.names:
            index = 0 if len(results) > 1 else None
            measured = objective.measured(batch, results[0].outputs, is_training=False, index=index)
            others += metrics.of_built_in(measured)
            others += metrics.of_functions(measured, samples) if averages_functions else []
        check_names([(results[0].values, 0), *others, (metrics.objects, 0)])
        tally.add([*((losses.values, losses.weight) for losses in results), *others])
        return measured

    def scores_of_function(self, logged: list[tuple[str, Any]]) -> dict[str, float]:
        """By the user's `evaluate`, if there is one. Every rank calls it, and rank 0's scores count."""
        objective, hardware = self._objective, self._hardware
        if objective.metrics.evaluate is None:
            return {}
        with self.undisturbed(), hardware.ranks.together():
            seed_all(derive(self._seed, "evaluate"), 0, hardware.accelerators)
            scores = self._forward(objective.metrics.scores_of, objective.model, context=objective.precision.autocast())
        return hardware.ranks.gather({name: float(value) for name, value in logged} | scores)[0]

    def result_of(self, function: Callable[[Any], Any]) -> Any:
        """Call a function of the model under a seed that is always the same. The caller keeps the run undisturbed."""
        seed_all(derive(self._seed, "trace"), 0, self._hardware.accelerators)
        return self._forward(function, self._objective.model, context=contextlib.nullcontext())

    def predict(self, source: Source, before_batch: BeforeBatch, seed: int | None) -> Any:
        """The outputs for all samples, joined in order on the CPU."""
        outputs, sizes, (source, rows) = [], [], self._by_length(source, is_shared=False)
        with self.one_pass(source, before_batch, sharded=False, phase="predict", seed=seed) as each:
            for _, batch, samples in each:
                outputs.append(self._predicted(batch))
                sizes.append(samples)
            count = len(outputs)
            self._objective.conventions.end_pass()
            if count > 1 and set(sizes) == {samples} and is_ambiguous(outputs[-1], samples):
                # Not every model takes a batch of another size.
                with contextlib.suppress(Exception), self._objective.preserver().preserved():
                    other, size = source.resized_batch() or (None, samples - 1)
                    other = rows_of(batch, samples, slice(1, None)) if other is None else self._objective.prepare(other)
                    outputs_there = self._predicted(other)
                    if size and _shapes(outputs_there) != _shapes(outputs[-1]):  # else it has missed the samples
                        outputs.append(outputs_there)
                        sizes.append(size)
            self._objective.wait()
        result = joined(outputs, sizes, count)
        return result if rows is None else in_order(result, rows.argsort())

    def _predicted(self, batch: Any) -> Any:
        self._objective.lead("predict_step", batch)
        return on_cpu(self._forward(self._objective.recipe.predict_step, batch))


def _shapes(outputs: Any) -> list[Any]:
    return [tensor.shape for tensor in tensors_in(outputs)]
