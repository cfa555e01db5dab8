"""Score the model, or collect its outputs, and leave the run exactly as it was."""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch

from nbtrain._engine import switching
from nbtrain._engine.augmentation import AugmentationWatch
from nbtrain._engine.explaining import explained, release_last_failure
from nbtrain._engine.losses import Losses, Tally
from nbtrain._engine.metrics import check_names
from nbtrain._engine.modules import in_eval_mode
from nbtrain._engine.outputs import is_ambiguous, joined, on_cpu
from nbtrain._engine.run import Run
from nbtrain._engine.state import has_state
from nbtrain._engine.undo import Undo
from nbtrain._errors import DatasetError
from nbtrain._nested import map_tensors, rows_of, tensors_in
from nbtrain._seeding import derive, seed_all
from nbtrain._signals import signals
from nbtrain.data._sources import Source

Batches = Generator[tuple[int, Any, int], None, None]


@contextlib.contextmanager
def undisturbed(run: Run) -> Iterator[None]:
    """Eval mode without gradients. Whatever the block does to modes, buffers and the recipe's state is undone."""
    release_last_failure()
    modules = [run.model, *run.criteria()]
    undo = Undo(modules, filter(has_state, [run.recipe]))
    with switching.for_evaluation(run.optimizers()):
        undo.keep()
        try:
            with in_eval_mode(modules), torch.no_grad():
                yield
        finally:
            undo.restore()


@contextlib.contextmanager
def one_pass(run: Run, source: Source, *, sharded: bool) -> Iterator[Batches]:
    """An undisturbed pass, the same each time. It gives each batch's number, the batch on the device, and its size."""
    with undisturbed(run), contextlib.closing(_batches(run, source, sharded)) as each:
        yield each


def _batches(run: Run, source: Source, sharded: bool) -> Batches:
    index, stride = (run.ranks.rank, run.ranks.size) if sharded else (0, 1)
    source.seed, source.stride = derive(run.seed, "eval data"), stride
    state, stream = source.state_at(0, 0), derive(run.seed, "eval")
    try:
        while True:
            if signals.count and run.ranks.size == 1 and not run.in_hook:
                raise KeyboardInterrupt  # an evaluation can simply be made again
            signals.abandonable = run.ranks.size == 1
            source.visit(0, index)
            if not source.has(0, index):
                return
            batch, samples = source.get(0, index)
            batch = source.pinned(batch, run.device)
            seed_all(stream, index, run.accelerators)
            yield index, run.prepare(batch), samples
            signals.abandonable = False
            run.poll()
            index += stride
    finally:
        signals.abandonable = False
        source.restore(0, 0, state)


def _forward(run: Run, method: Callable[..., Any], *arguments: Any) -> Any:
    with run.computing():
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


def score_batch(run: Run, batch: Any, samples: int) -> list[Losses]:
    """The result of the recipe's `eval_step`; for alternating optimizers, one for each."""
    results = []
    for index in range(len(run.groups)) if run.alternates and not run.recipe._steps_itself else [None]:
        arguments = (batch, run.criterion) if index is None else (batch, run.criterion, index)
        result = _forward(run, run.recipe.eval_step, *arguments)
        results.append(Losses(result, samples, () if index is None else run.groups, index))
    return results


def evaluate(run: Run, source: Source) -> dict[str, float]:
    """The mean of every loss and metric over the whole source."""
    tally, metrics, seen = Tally(), run.metrics, []
    metrics.reset()
    watch = AugmentationWatch(run.recipe)
    watch.is_needed &= not run.recipe._is_watched
    with one_pass(run, source, sharded=True) as each:
        for _, batch, samples in each:
            with watch.watching(batch) if watch.is_needed and not watch.found else contextlib.nullcontext():
                results = score_batch(run, batch, samples)
            records = [(losses.values, losses.weight) for losses in results]
            if metrics.names:
                pair = run.metric_inputs(batch, results[0].outputs)
                averaged = metrics.averaged(*pair, samples, run.criterion)
                check_names([records[0], *averaged, (metrics.objects, 0)])
                records += averaged
                if run.ranks.size == 1:
                    metrics.update(*pair)
                elif metrics.objects:
                    seen.append(map_tensors(torch.Tensor.cpu, pair))
            tally.add(records)
        if run.ranks.size > 1:
            everyone = run.ranks.gather((tally, seen))
            tally.merged([entry[0] for entry in everyone])
            for pair in (pair for entry in everyone for pair in entry[1]):
                metrics.update(*map_tensors(lambda tensor: tensor.to(run.device), pair))
        if not tally.sums:
            raise DatasetError("The evaluation gave no losses: there were no batches, or eval_step returned None.")
        tally.add([(metrics.compute(), 1)])
    run.recipe._is_watched = True
    if watch.found:
        run.notice_once(
            f"{type(run.recipe).__name__}.train_step alters the batch, and also evaluates, so the scores are for "
            "altered data. To score the data as it is, give the recipe an eval_step."
        )
    return tally.means(run.groups)


def predict(run: Run, source: Source) -> Any:
    """The outputs for all samples, joined in order on the CPU."""
    outputs, sizes = [], []
    with one_pass(run, source, sharded=False) as each:
        for _, batch, samples in each:
            outputs.append(on_cpu(_forward(run, run.recipe.predict_step, batch)))
            sizes.append(samples)
        count = len(outputs)
        if count > 1 and set(sizes) == {samples} and samples > 1 and is_ambiguous(outputs[-1], samples):
            with contextlib.suppress(Exception):  # not every batch can be cut
                outputs.append(on_cpu(_forward(run, run.recipe.predict_step, rows_of(batch, samples, slice(1, None)))))
                sizes.append(samples - 1)
            if len(outputs) > count and shapes_of(outputs[-1]) == shapes_of(outputs[-2]):  # the cut missed the samples
                del outputs[count:], sizes[count:]
    return joined(outputs, sizes, count)


def shapes_of(outputs: Any) -> list[Any]:
    return [tensor.shape for tensor in tensors_in(outputs)]
