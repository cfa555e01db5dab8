"""What the checks share: samples of the data, and one watched pass of each of a few batches."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._debug.batches import Batch, axis_of
from nbtrain._debug.bench import Bench, to_minimise
from nbtrain._debug.checks.watchers import Firing, LossCalls, RawInputs, Uses
from nbtrain._debug.findings import Finding
from nbtrain._debug.tracing.births import Births
from nbtrain._loop.loop import Loop
from nbtrain._nested import map_tensors, tensors_in
from nbtrain._seeding import derive
from nbtrain._step.explaining import explained
from nbtrain._step.groups import Group, alternate
from nbtrain._store.state import size_of
from nbtrain.data._sources import Source

_READING_SECONDS, _MOST_BYTES = 1.5, 2**27  # for each of the two sets
_PASS_SECONDS, _ENOUGH_SAMPLES, _MOST_BATCHES = 2.0, 256, 32


class CannotCheck(Exception):
    """Its message is the reason."""


class Lab:
    def __init__(self, parts: Parts, loop: Loop, before_batch: Callable[[], None]) -> None:
        self.parts, self.loop, self.bench, self.before_batch = parts, loop, Bench(parts), before_batch
        self.findings: list[Finding] = []
        self.failure: Exception | None = None  # of an ordinary training pass
        self.calls, self.firing, self.raw, self.uses = LossCalls(), Firing(), RawInputs(), Uses(parts)
        self.aimed_at: set[Group] = set()  # the optimizers that a pass had a loss for
        self.births: list[Births] = []
        self._valid_state = None if parts.data.valid is None else parts.data.valid.state_at(0, 0)

    def close(self) -> None:
        if self.parts.data.valid is not None and self._valid_state is not None:
            self.parts.data.valid.restore(0, 0, self._valid_state)

    def has_found(self, *kinds: str) -> bool:
        return any(finding.kind in kinds for finding in self.findings)

    @functools.cached_property
    def train(self) -> list[Batch]:
        """Batches from all over an epoch, on the CPU: all of them, if the data is small."""
        return self._read(self.parts.data.train, self.loop.progress.epoch)

    @functools.cached_property
    def valid(self) -> list[Batch]:
        if (source := self.parts.data.valid) is None:
            return []
        source.seed, source.stride = derive(self.parts.seed, "eval data"), 1
        return self._read(source, 0)

    def _read(self, source: Source | None, epoch: int) -> list[Batch]:
        batches: list[Batch] = []
        deadline, size = time.monotonic() + _READING_SECONDS, 0
        for raw, rows, has_indices in _spread(source, epoch) if source is not None else ():
            self.before_batch()
            value = self.parts.objective.recipe.format_batch(
                map_tensors(lambda tensor: tensor, raw)
            )  # in containers of its own
            is_like_the_last = batches and batches[-1].size == len(rows)
            axis = batches[-1].axis if is_like_the_last else axis_of(value, rows, source if has_indices else None)
            batches.append(Batch(value, rows, axis, raw))
            if (size := size + size_of({"batch": value})) > _MOST_BYTES or time.monotonic() > deadline:
                break
        return batches

    @property
    def is_one_graph(self) -> bool:
        """Whether the rows are the nodes of a graph, which see each other, rather than samples."""
        tensors = [*tensors_in(self.train[0].value), *self.parts.objective.model.buffers()]
        shapes = [tuple(tensor.shape) for tensor in tensors if tensor.ndim == 2]
        return len(self.train) == 1 and (self.train[0].size,) * 2 in shapes

    def placed(self, batch: Batch) -> Batch:
        return batch._replace(value=self.parts.objective.place(batch.value))

    def some(self, batches: list[Batch], seconds: float = _PASS_SECONDS) -> Iterator[Batch]:
        """On the device, one by one, until there have been enough or the time is up."""
        deadline, samples = time.monotonic() + seconds, 0
        for number, batch in enumerate(batch for batch in batches if batch.size > 1 or batches[0].size == 1):
            self.before_batch()
            yield self.placed(batch)
            samples += batch.size
            is_enough = samples >= _ENOUGH_SAMPLES and number >= 3
            if is_enough or number + 1 >= _MOST_BATCHES or time.monotonic() > deadline:
                return

    @functools.cached_property
    def watched(self) -> bool:
        """Make the training passes, forward and backward, that the watchers see. False if one has raised."""
        if self.parts.objective.conventions.steps_own_optimizers:
            raise CannotCheck("the model makes its own update")
        try:
            for number, batch in enumerate(self.some(self.train)):
                self.births.append(self.watch(batch, number, [self.calls, self.firing, self.raw, self.uses]))
        except Exception as error:
            self.failure = (isinstance(error, ValueError | IndexError) and explained(error, 0)) or error
        return self.failure is None

    def watch(self, batch: Batch, seed: int, watchers: list[Any]) -> Births:
        groups, births = self.parts.groups, Births()
        with self.bench.unchanged():
            for index in range(len(groups) if alternate(self.parts.objective.recipe, groups) else 1):
                losses = self.bench.run(batch, [*watchers, births], training=True, seed=seed, index=index)
                self.aimed_at |= {group for loss, own in losses.objectives for group in own if _counts(loss)}
                if wanted := [loss for loss in to_minimise(losses) if loss.requires_grad and float(losses.weight)]:
                    with self.uses.sparing_strangers():
                        sum(loss.sum() for loss in wanted).backward()  # type: ignore[union-attr]
                births.birth = births.birth if float(losses.weight) else None  # a mean over nothing counts for nothing
            self.uses.note_gradients()
        return births

    def need_passes(self) -> None:
        if not self.watched:
            raise CannotCheck("a training pass fails")


def _counts(loss: Any) -> bool:
    return bool(loss != 0)  # a model may switch a loss off by a factor of 0


def _spread(source: Source, epoch: int) -> Iterator[tuple[Any, Any, bool]]:
    """Each batch once, in an order whose start already covers the epoch. A stream is read from its start."""
    if source.length and source.has(epoch, 0) and source.rows(epoch, 0):
        bits = max(1, (source.length - 1).bit_length())
        for index in (int(f"{number:0{bits}b}"[::-1], 2) for number in range(2**bits)):
            if index < source.length and source.has(epoch, index) and (rows := source.rows(epoch, index)):
                yield source.batch_of(rows), rows, True
        return
    position = 0
    for index in itertools.takewhile(lambda index: source.has(epoch, index), range(4096)):
        value, size = source.get(epoch, index)
        yield value, source.rows(epoch, index) or range(position, position + size), False
        position += size
