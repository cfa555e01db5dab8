"""Score the model, or collect its outputs, and leave the run exactly as it was."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import torch

from nbtrain._errors import DatasetError
from nbtrain._hardware.devices import Hardware
from nbtrain._nested import map_tensors, rows_of, tensors_in
from nbtrain._notices import Notices
from nbtrain._seeding import derive, seed_all
from nbtrain._signals import signals
from nbtrain._step import switching
from nbtrain._step.augmentation import AugmentationWatch
from nbtrain._step.explaining import explained, release_last_failure
from nbtrain._step.groups import Group, alternate
from nbtrain._step.losses import Losses, Tally
from nbtrain._step.metrics import check_names
from nbtrain._step.modes import in_eval_mode
from nbtrain._step.objective import Objective
from nbtrain._step.outputs import is_ambiguous, joined, on_cpu
from nbtrain._step.undo import Undo
from nbtrain.data._sources import Source
from nbtrain.recipes._base import has_unclear_targets

Batches = Generator[tuple[int, Any, int], None, None]
BeforeBatch = Callable[[], None]  # lets the caller show progress, or end the pass by raising
_LAST_ITEM = (
    "metrics= takes a batch's last item for the targets. If they are another item, put that last, or compute the "
    "metric in your step and return it beside the loss."
)


class Evaluator:
    def __init__(
        self,
        objective: Objective,
        groups: Sequence[Group],
        hardware: Hardware,
        seed: int,
        notices: Notices,
        averages: Sequence[switching.Average] = (),
    ) -> None:
        self._objective, self._groups, self._hardware, self._seed = objective, groups, hardware, seed
        self._averages, self._notices = averages, notices
        self._watch = AugmentationWatch(objective.recipe, notices)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Eval mode without gradients. Whatever the block does to modes, buffers and the recipe's state is undone."""
        release_last_failure()
        modules = self._objective.modules()
        undo = Undo(modules, self._objective.recipe)
        with switching.for_evaluation(self._groups), switching.applied(self._averages):
            undo.keep()
            try:
                with self._objective.conventions.undone(), in_eval_mode(modules), torch.no_grad():
                    yield
            finally:
                undo.restore()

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
    ) -> Iterator[Batches]:
        """An undisturbed pass, the same each time. It gives each batch's number, the prepared batch and its size."""
        batches = self._batches(
            source, before_batch, sharded, most, self._seed if seed is None else derive(seed, "own")
        )
        with self.undisturbed(), contextlib.closing(batches) as each:
            try:
                seed_all(derive(self._seed, "eval"), -1, self._hardware.accelerators)
                self._objective.conventions.begin_pass(phase)
                yield each
            finally:
                self._objective.conventions.leave_pass()

    def _batches(
        self, source: Source, before_batch: BeforeBatch, sharded: bool, most: int | None, seed: int
    ) -> Batches:
        hardware, ranks = self._hardware, self._hardware.ranks
        index, stride = (ranks.rank, ranks.size) if sharded else (0, 1)
        source.seed, source.stride = derive(seed, "eval data"), stride
        state, stream = source.state_at(0, 0), derive(seed, "eval")
        try:
            while most is None or index < most:
                before_batch()
                signals.abandonable = ranks.size == 1
                source.visit(0, index)
                if not source.has(0, index):
                    return
                batch, samples = source.get(0, index)
                seed_all(stream, index, hardware.accelerators)
                self._objective.conventions.batch_number = index // stride
                yield index, self._objective.prepare(source.pinned(batch, hardware.device)), samples
                signals.abandonable = False
                index += stride
        finally:
            signals.abandonable = False
            source.restore(0, 0, state)

    def _forward(self, method: Callable[..., Any], *arguments: Any) -> Any:
        with self._objective.forward_context():
            try:
                return method(*arguments)
            except (ValueError, IndexError) as error:
                if (ours := explained(error, 0)) is None:
                    raise
                raise ours from error
            except RuntimeError as error:
                if "does not require grad" not in str(error):
                    raise
            with torch.enable_grad():  # the model takes a gradient of its own, as a gradient penalty does
                return map_tensors(torch.Tensor.detach, method(*arguments))

    def score_batch(self, batch: Any, samples: int) -> list[Losses]:
        """The result of the recipe's `eval_step`; for alternating optimizers, one for each."""
        objective, groups = self._objective, self._groups
        if objective.conventions.steps_own_optimizers or not alternate(objective.recipe, groups):
            return [Losses(self._forward(objective.recipe.eval_step, batch, objective.criterion), samples, (), None)]
        return [
            Losses(self._forward(objective.recipe.eval_step, batch, objective.criterion, index), samples, groups, index)
            for index in range(len(groups))
        ]

    def evaluate(
        self, source: Source, before_batch: BeforeBatch, logged: list[tuple[str, Any]], most: int | None
    ) -> dict[str, float]:
        """The mean of every loss and metric over the source, and of the values that a batch adds to `logged`."""
        objective, metrics, ranks = self._objective, self._objective.metrics, self._hardware.ranks
        tally, for_objects = Tally(), []
        metrics.reset()
        with self.one_pass(source, before_batch, sharded=True, most=most) as each:
            for _, batch, samples in each:
                with self._watch.watching(batch):
                    results = self.score_batch(batch, samples)
                others = [(dict(logged), samples)]
                logged.clear()
                if metrics.names:
                    if has_unclear_targets(objective.recipe, batch):
                        self._notices.once(_LAST_ITEM)
                    pair = objective.metric_inputs(batch, results[0].outputs)
                    others += metrics.averaged(*pair, samples, objective.criterion)
                    if ranks.size == 1:
                        metrics.update(*pair)
                    elif metrics.objects:
                        for_objects.append(map_tensors(torch.Tensor.cpu, pair))
                check_names([(results[0].values, 0), *others, (metrics.objects, 0)])
                tally.add([*((losses.values, losses.weight) for losses in results), *others])
            if ranks.size > 1:
                tallies, pairs = zip(*ranks.gather((tally, for_objects)), strict=True)
                tally.merged(tallies)
                for pair in (pair for of_one_rank in pairs for pair in of_one_rank):
                    metrics.update(*map_tensors(lambda tensor: tensor.to(self._hardware.device), pair))
            if not tally.sums:
                raise DatasetError("The evaluation gave no losses: there were no batches, or eval_step returned None.")
            tally.add([(metrics.compute(), 1)])
            tally.add([({k: v for k, v in objective.conventions.end_pass().items() if k not in tally.sums}, 1)])
        self._watch.finish()
        return tally.means(self._groups)

    def predict(self, source: Source, before_batch: BeforeBatch, seed: int | None) -> Any:
        """The outputs for all samples, joined in order on the CPU."""
        outputs, sizes, step = [], [], self._objective.recipe.predict_step
        with self.one_pass(source, before_batch, sharded=False, phase="predict", seed=seed) as each:
            for _, batch, samples in each:
                outputs.append(on_cpu(self._forward(step, batch)))
                sizes.append(samples)
            count = len(outputs)
            self._objective.conventions.end_pass()
            if count > 1 and set(sizes) == {samples} and is_ambiguous(outputs[-1], samples):
                with contextlib.suppress(Exception):  # not every model takes a batch of another size
                    other, size = source.resized_batch() or (None, samples - 1)
                    other = rows_of(batch, samples, slice(1, None)) if other is None else self._objective.prepare(other)
                    outputs_there = on_cpu(self._forward(step, other))
                    if size and _shapes(outputs_there) != _shapes(outputs[-1]):  # else it has missed the samples
                        outputs.append(outputs_there)
                        sizes.append(size)
        return joined(outputs, sizes, count)


def _shapes(outputs: Any) -> list[Any]:
    return [tensor.shape for tensor in tensors_in(outputs)]
