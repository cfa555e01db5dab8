"""The one loop. `advance` makes a single transition: start an epoch, update, end its training, evaluate, or end it."""

import functools
import math
from typing import Any

from nbtrain._engine import edits, switching
from nbtrain._engine.evaluation import evaluate
from nbtrain._engine.layers import LayerWatch
from nbtrain._engine.losses import means
from nbtrain._engine.run import Run
from nbtrain._engine.update import Step
from nbtrain._errors import ConfigError, some, unknown
from nbtrain._nested import frozen
from nbtrain._results import StepResult
from nbtrain._seeding import derive, seed_all
from nbtrain._signals import signals


def settled(run: Run) -> bool:
    """Whether the last step's evaluation and epoch end are done, so that a call may return here."""
    progress = run.progress
    if progress.eval_due or progress.phase == "closing":
        return False
    return progress.phase == "between" or _has_batch(run, progress.batch)


def advance(run: Run, *, inspect: bool = False) -> None:
    """Make the next transition, then what its hooks asked for. `inspect` measures each layer of an update."""
    progress = run.progress
    moves, run.inside = progress.moves, True
    try:
        if progress.eval_due:
            _evaluate(run)
        elif progress.phase == "between":
            _start_epoch(run)
        elif progress.phase == "closing":
            _end_epoch(run)
        elif _has_batch(run, progress.batch):
            _update(run, inspect)
        else:
            _end_training(run)
    finally:
        run.inside, run.upcoming = False, 0
        if progress.moves == moves:
            run.queued.clear()  # the hooks will run, and ask, again
        elif run.ranks.size == 1 and run.queued:
            edits.apply_queued(run)


def fetch_window(run: Run, epoch: int, first: int) -> tuple[list[tuple[Any, int]], int]:
    """This rank's batches of the step that begins at batch `first`, and how many the step has on all ranks."""
    source, ranks = run.train, run.ranks
    if source is None:
        raise ConfigError("This trainer has no training data. Pass train_data to Trainer.")
    window, count = [], 0
    try:
        signals.abandonable = ranks.size == 1
        source.visit(epoch, first)
        while count < run.applied["grad_accum_steps"] * ranks.size and source.has(epoch, first + count):
            if count % ranks.size == ranks.rank:
                batch, samples = source.get(epoch, first + count)
                window.append((source.pinned(batch, run.device), samples))
            count += 1
    finally:
        signals.abandonable = False
    return window, count


def make_step(run: Run, number: int, window: list[tuple[Any, int]]) -> Step:
    """The update that follows `number` finished ones, under that step's own seed."""
    seed = functools.partial(seed_all, derive(run.seed, "step", run.ranks.rank), number, run.accelerators)
    step = Step(run, seed, weighted=len(window) > 1 or run.ranks.size > 1)
    step.make(window)
    return step


def training_modes(run: Run) -> None:
    switching.for_training(run.optimizers())
    if kept := run.modes.for_training(run.modules):
        run.notice(f"These submodules are in eval mode and stay so: {some(kept)}. model.train() would train them too.")


def _has_batch(run: Run, index: int) -> bool:
    try:
        signals.abandonable = run.ranks.size == 1  # an iterable has to be read to find out
        return run.train is not None and run.train.has(run.progress.epoch, index)
    finally:
        signals.abandonable = False


def _fire(run: Run, hook: str) -> None:
    if run.hooks.listeners[hook]:
        seed_all(derive(run.seed, hook), run.progress.step, run.accelerators)
        run.fire(hook)


def _start_epoch(run: Run) -> None:
    for hook in ("on_epoch_start", "on_train_epoch_start"):
        try:
            _fire(run, hook)
        except KeyboardInterrupt:  # unlike a failure, an interrupt must not make the hooks fire twice
            run.request_end("interrupted")
    run.progress.phase = "train"
    run.progress.moves += 1


def _update(run: Run, inspect: bool) -> None:
    progress, groups = run.progress, run.groups
    run.timeline.consider(run)
    run.upcoming = 1
    before = [frozen(part.state_dict(), on_cpu=False) for part in run.early_parts]
    try:
        _fire(run, "on_train_step_start")
        if not run.model.training:
            training_modes(run)
        window, count = fetch_window(run, progress.epoch, progress.batch)
        rates = [group.lr for group in groups]
        watch = LayerWatch(run) if inspect else None
        step = make_step(run, progress.step, window)
    except BaseException:
        for part, state in zip(run.early_parts, before, strict=True):
            part.load_state_dict(state)
        raise

    # From here to the hooks nothing can be interrupted, so the step is counted whole.
    progress.step += 1
    progress.moves += 1
    progress.batch += count
    progress.samples += sum([samples for _, samples in window]) * count // max(1, len(window))
    run.upcoming = 0
    every = run.applied["run_eval_steps"]
    progress.eval_due = bool(every) and progress.step % (every or 1) == 0 and _evaluates(run)
    _record(run, step, rates, watch.finish() if watch else None)
    for group in groups:
        if group.per_update:
            group.step_schedule()
    run.saver.stepped(run)
    _fire(run, "on_train_step_end")


def _record(run: Run, step: Step, rates: list[float], layers: Any) -> None:
    progress, history, groups = run.progress, run.history, run.groups
    for name, total in step.tally.sums.items():
        if total == total:  # a metric may be undefined for one batch
            progress.sums[name] = progress.sums.get(name, 0.0) + total
            progress.weights[name] = progress.weights.get(name, 0.0) + step.tally.weights[name]
    values = step.tally.means(groups)
    norm = step.norms.get(groups[0], math.nan)
    history._record(progress.step, "train/", values)
    history._record(progress.step, "", {"lr": rates[0], "grad_norm": norm})
    if len(groups) > 1:
        history._record(progress.step, "lr/", {group.name: rate for group, rate in zip(groups, rates, strict=True)})
        history._record(progress.step, "grad_norm/", {group.name: value for group, value in step.norms.items()})
    run.last = StepResult(progress.step, values.pop("loss"), values, rates[0], norm, step.batch, step.outputs, layers)


def _evaluates(run: Run) -> bool:
    return run.valid is not None and run.config.run_eval


def _end_training(run: Run) -> None:
    progress = run.progress
    run.recipe._end_epoch()
    if progress.sums:
        run.history._record(progress.step, "epoch/", means(progress.sums, progress.weights, run.groups))
    progress.phase = "closing"
    progress.eval_due = _evaluates(run) and progress.evaluated_at != progress.step
    progress.moves += 1
    _fire(run, "on_train_epoch_end")


def _evaluate(run: Run) -> None:
    progress = run.progress
    scores = evaluate(run, run.valid) if run.valid is not None else None
    is_best = scores is not None and _judge(run, scores)
    run.history._record(progress.step, "eval/", scores or {})
    progress.eval_due, progress.evaluated_at = False, progress.step
    progress.moves += 1
    _after_scores(run, "on_eval_end", is_best)


def _end_epoch(run: Run) -> None:
    progress = run.progress
    by_training = not _evaluates(run) and bool(progress.sums)
    is_best = by_training and _judge(run, means(progress.sums, progress.weights, run.groups))
    progress.epoch += 1
    progress.moves += 1
    progress.phase, progress.batch, progress.samples, progress.sums, progress.weights = "between", 0, 0, {}, {}
    for group in run.groups:
        if not group.per_update:
            group.step_schedule(progress.score)
    carried, run.carried = run.carried, {}
    try:
        _after_scores(run, "on_epoch_end", is_best)
    finally:
        if carried and not run.replaying:  # a replay has it among its edits
            run.queued.append(("set again", carried))


def _after_scores(run: Run, hook: str, is_best: bool) -> None:
    if is_best:
        run.queued.append(("best", None))  # kept after the hooks, so that it holds the callbacks' new state
    _fire(run, hook)


def target_of(run: Run, scores: dict[str, float]) -> float:
    if run.target not in scores:
        raise unknown("target_loss", run.target, scores)
    return scores[run.target]


def beats_best(run: Run, score: float) -> bool:
    return math.isfinite(score) and (run.progress.best is None or run.sign * score < run.sign * run.progress.best)


def _judge(run: Run, scores: dict[str, float]) -> bool:
    """Take new scores as the run's, and say whether they are its best."""
    progress, score = run.progress, target_of(run, scores)
    progress.metrics, progress.score = scores, score
    if not beats_best(run, score):
        return False
    progress.best, progress.best_step = score, progress.step
    return True
