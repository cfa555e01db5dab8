"""Samples with their losses."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from nbtrain._debug.batches import Batch, inputs_and_target
from nbtrain._nested import deep_copy

Decode = Callable[[Any], str]


@dataclass(repr=False, eq=False)
class Sample:
    """One sample, from `worst` or `inspect`.

    Attributes:
        index: Its row in the dataset or, for an iterable, its place in the stream.
        loss: Its own loss.
        input: What the model was given.
        output: What the model made of it.
        target: What the loss compared that with.
    """

    index: Any
    loss: float
    input: Any
    output: Any
    target: Any

    def __repr__(self) -> str:
        is_number = isinstance(self.target, torch.Tensor) and self.target.numel() == 1
        target = f", target={self.target.item():.4g}" if is_number else ""
        return f"Sample(index={self.index}, loss={self.loss:.4g}{target})"


class Samples(list[Sample]):
    """A list that a notebook shows as a grid of images or as a table. So does a slice of it."""

    def __init__(self, samples: Iterable[Sample] = (), decode: Decode | None = None) -> None:
        super().__init__(samples)
        self._decode = decode

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Samples(found, self._decode) if isinstance(index, slice) else found

    def _repr_html_(self) -> str:
        from nbtrain._ui.samples import as_html

        return as_html(self, self._decode)


def sample_at(batch: Batch, place: int, loss: float, output: Any) -> Sample:
    inputs, target = inputs_and_target(batch.pick(batch.value, place))
    return Sample(batch.rows[place], loss, *deep_copy([inputs, output, target]))


def badness(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss
