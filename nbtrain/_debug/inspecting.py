"""Make a step again under instruments: for `inspect`, and for the message of a `NonFiniteError`."""

import contextlib
import math
import weakref
from collections.abc import Sequence
from typing import Any

from nbtrain._build.builder import Builder
from nbtrain._build.parts import Parts
from nbtrain._control.rewind.visiting import Visits
from nbtrain._control.view import Report
from nbtrain._debug import causes
from nbtrain._debug.batches import Batch
from nbtrain._debug.bench import Bench, kept_attributes, value_of
from nbtrain._debug.causes import Before
from nbtrain._debug.findings import Finding, layer_named, rows_named
from nbtrain._debug.inspection import Inspection
from nbtrain._debug.recording import Recording
from nbtrain._debug.samples import SCORED_ALONE, Decode, Sample, Samples, badness
from nbtrain._errors import ConfigError, DatasetError, NonFiniteError
from nbtrain._history import History
from nbtrain._loop.loop import Loop
from nbtrain._loop.progress import Progress
from nbtrain._results import Layers
from nbtrain._step.update import Update, Window

_WITHOUT_A_CAUSE = (
    "This error's .batch is the batch. Pass over it with trainer.skip_batch(), or trainer.rewind(step) and "
    "trainer.set(lr=...) to go on at a lower rate."
)


class Inspector:
    def __init__(self, builder: Builder, loop: Loop, visits: Visits) -> None:
        self._builder, self._loop, self._visits = builder, loop, visits
        explain = weakref.WeakMethod(self.explain)  # or the loop and this would keep each other alive
        loop.explain = lambda error, window: (method := explain()) and method(error, window)
        self._decode: Decode | None = None  # the last that the user has given; the panel uses it too

    def take_decode(self, decode: Decode | None) -> Decode | None:
        if decode is not None and not callable(decode):
            raise ConfigError(f"decode must be a function of token ids, such as tokenizer.decode; got {decode!r}.")
        self._decode = self._decode if decode is None else decode
        return self._decode

    def inspect(self, step: int | None) -> Inspection:
        loop, history = self._loop, self._loop.journal.history
        newest = loop.progress.step + loop.has_failed
        step = newest if step is None else step
        if not 1 <= step <= newest:
            made = (
                f"The steps so far are 1 to {newest}." if newest else "No step has been made yet; check() needs none."
            )
            raise ConfigError(f"Cannot inspect step {step}. {made}")
        if self._builder.parts.objective.conventions.steps_own_optimizers:
            raise ConfigError("This model makes its own update, which inspect() cannot look into.")
        history = history._until(step)
        with kept_attributes(self._builder.parts), self._visits.before(step), loop.journal.holding():
            return self._inspect_next(step, history)

    def _inspect_next(self, step: int, history: History) -> Inspection:
        loop, window = self._loop, self._loop.open_step()[0]
        parts = self._builder.parts
        recording, update, error = self._rehearse(window)
        samples, gradients = recording.samples(), recording.gradients()
        other_loss, layers = self._loss_on_another_batch(), _activations(recording)
        samples, gradients = (_of_all(parts.hardware.ranks.gather(own)) for own in (samples, gradients))
        loss, note, findings = math.nan, "", []
        if update is not None:
            loss, norm = update.tally.means(parts.groups)["loss"], update.norms.get(parts.groups[0], math.nan)
            note = _difference(history, step, loss) or ("" if recording.has_true_losses else SCORED_ALONE)
            findings = causes.of_finite(samples, gradients, history, step, loss, norm, other_loss)
            weights = parts.updater.layers.begin(always=True)
            loop.update_on(window)
            measured = parts.updater.layers.finish(weights)()
        else:
            measured = parts.updater.layers.finish(None)()
            if isinstance(error, NonFiniteError):
                losses = [sample.loss for sample in samples]
                loss, findings = sum(losses) / max(1, len(losses)), self._non_finite(recording, other_loss)
            elif error is not None:
                note, findings = _raised(error, recording, samples)
        layers = {name: layers.get(name, {}) | measured.get(name, {}) for name in {**layers, **measured}}
        at_fault = [row for finding in findings for row in finding.indices]
        samples.sort(key=lambda sample: (badness(sample.loss), sample.index in at_fault), reverse=True)
        batch = getattr(error, "batch", None)
        if batch is None:
            batch = recording.all_passes[-1].batch.value if recording.all_passes else None
        return Inspection(step, loss, batch, layers, findings, Samples(samples, self._decode), note)

    def report(self, step: int | None) -> Report:
        inspection = self.inspect(step)
        train, rows = self._builder.parts.data.train, [row for one in inspection.findings for row in one.indices]
        rows = rows or [sample.index for sample in inspection.samples[:1]]
        return Report(inspection.step, inspection._repr_html_(), sorted(set(rows)) if train and train.has_rows else [])

    def explain(self, error: NonFiniteError, window: Window) -> None:
        """Add the cause to the error's message. The step of these batches has just been undone."""
        findings: list[Finding] = []
        if not self._builder.parts.objective.conventions.steps_own_optimizers:
            with self._loop.journal.holding(), contextlib.suppress(Exception):  # nothing may hide the error itself
                recording, _, again = self._rehearse(window)
                if isinstance(again, NonFiniteError):
                    findings = self._non_finite(recording, self._loss_on_another_batch())
        error.args = (f"{error} {findings[0].text if findings else _WITHOUT_A_CAUSE}",)
        error._has_diverged = any(finding.kind == "diverging" for finding in findings)

    def _rehearse(self, window: Window) -> tuple[Recording, Update | None, Exception | None]:
        loop, parts = self._loop, self._builder.parts
        rows, has_indices = _rows_of(window, parts, loop.progress)
        recording = Recording(Bench(parts), rows, has_indices=has_indices)
        try:
            with kept_attributes(parts):
                return (
                    recording,
                    parts.updater.rehearse(window, loop.progress.step + 1, loop.seed_step, recording),
                    None,
                )
        except Exception as error:
            return recording, None, error.with_traceback(None)

    def _non_finite(self, recording: Recording, other_loss: float | None) -> list[Finding]:
        loop, passes = self._loop, recording.all_passes
        batches, largest = [own[0].batch for own in recording.by_batch()], max([0, *(p.births.largest for p in passes)])
        before, step = Before(loop.journal.history), loop.progress.step + 1
        own = causes.of_non_finite(recording.birth, batches, before, step, largest, other_loss)
        of_ranks = self._builder.parts.hardware.ranks.gather((recording.birth is None, own))
        return min(of_ranks, key=lambda entry: entry[0])[1]

    def _loss_on_another_batch(self) -> float | None:
        """What the present weights make of a batch that they have been trained on."""
        loop, parts = self._loop, self._builder.parts
        source, epoch, bench = parts.data.train, loop.progress.epoch, Bench(parts)
        if source is None or not loop.progress.step:
            return None
        losses = []
        for value in self._other_batches(epoch):
            with contextlib.suppress(Exception):
                losses.append(value_of(bench.look(Batch(value, [0]), training=True), parts))
        return min(losses, key=badness, default=None)

    def _other_batches(self, epoch: int) -> list[Any]:
        """Two if they can be had, since one may itself be unusual."""
        loop, parts, found = self._loop, self._builder.parts, []
        source, here = parts.data.train, loop.progress.batch
        if source is not None and source.length and source.rows(epoch, here % source.length) and not source.has_state:
            for index in dict.fromkeys((here - back) % source.length for back in (1, 2)):
                if rows := source.rows(epoch, index):
                    found.append(parts.objective.prepare(source.batch_of(rows)))
        return found or ([] if loop.last is None else [loop.last.batch])


def _rows_of(window: Window, parts: Parts, progress: Progress) -> tuple[list[Sequence[Any]], bool]:
    """Those of each batch of the next step, and whether they are indices. If not, they count along the stream."""
    source, ranks, position = parts.data.train, parts.hardware.ranks, progress.samples
    rows: list[Sequence[Any]] = []
    has_indices = True
    for number, (_, size) in enumerate(window):
        own = source and source.rows(progress.epoch, progress.batch + number * ranks.size + ranks.rank)
        rows.append(own or range(position + size * ranks.rank, position + size * (ranks.rank + 1)))
        position, has_indices = position + size * ranks.size, has_indices and bool(own)
    return rows, has_indices


def _of_all(lists: Sequence[list[Any]]) -> list[Any]:
    return [item for own in lists for item in own]


def _activations(recording: Recording) -> Layers:
    layers: Layers = {}
    for one in recording.all_passes:
        layers |= one.layers.activations
    return layers


def _difference(history: History, step: int, loss: float) -> str:
    if step not in history.steps("train/loss")[-1:]:
        return "It does not fail when it is made again."
    then = history["train/loss"][-1]
    if math.isclose(loss, then, rel_tol=0.02, abs_tol=1e-4) or (math.isnan(loss) and math.isnan(then)):
        return ""
    return f"Its loss was {then:.4g} in training. The data or code has changed since, or has a random generator."


def _raised(error: Exception, recording: Recording, samples: list[Sample]) -> tuple[str, list[Finding]]:
    """The rows at fault are those that also fail alone."""
    rows = [sample.index for sample in samples if math.isnan(sample.loss)]
    rows = rows if len(rows) < len(samples) else []
    module = recording.all_passes[-1].failed_in if recording.all_passes else None
    place = f" in {layer_named(module)}" * bool(module) if module else ""
    note = f"It raises {type(error).__name__}{place}{f', for {rows_named(rows)}' * bool(rows)}: {error}"
    is_of_labels = isinstance(error, DatasetError) and any(word in str(error) for word in ("label", "target"))
    return note, [Finding("bad_labels", str(error), [], rows)] * is_of_labels
