"""Whether an epoch is grouped by length, and by which lengths. Both are settled at its first batch."""

from collections.abc import Mapping
from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._hardware.ranks import Ranks
from nbtrain._loop.progress import Progress
from nbtrain._nested import deep_copy
from nbtrain.data._sources import Source


class Ordering:
    """Owns the samples' lengths.

    They are part of the run's state, since data that is mended or cropped at random would give others when it is read
    again. The rest of the epoch would then repeat and miss samples.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self.state: dict[str, Any] | None = None  # the label of the "data", and the lengths in each rank's "shares"

    def restore(self, state: Mapping[str, Any] | None) -> None:
        self.state = deep_copy(state)

    def doubt(self) -> None:
        """The run has come to other data, which is to be measured for the next epoch."""
        self.state = self.state and {**self.state, "data": None}

    def settle(self, parts: Parts, progress: Progress) -> None:
        """Before batches are used or skipped."""
        if (source := parts.data.train) is None:
            return
        if not progress.batch:
            size = parts.batches_per_step * (source.batch_size or 1)
            progress.grouping = [size, sorted(source.excluded)] if source.is_grouped else None
        if source.is_grouped and progress.grouping and (self.state is None or not progress.batch):
            source.has(progress.epoch, 0)  # the data may grow with each epoch
            self._measure(source, parts.data.edits.label)
        self.apply(source, progress)

    def _measure(self, source: Source, label: str) -> None:
        state, ranks = self.state, self._ranks
        is_stale = (
            state is None
            or (state["data"], len(state["shares"])) != (label, ranks.size if source.is_own else 1)
            or len(self._own_share(state)) != source.samples
        )
        if ranks.any(is_stale) if source.is_own else is_stale:
            lengths = source.lengths()
            self.state = {"data": label, "shares": ranks.gather(lengths) if source.is_own else [lengths]}

    def _own_share(self, state: Mapping[str, Any]) -> Any:
        return state["shares"][self._ranks.rank % len(state["shares"])]

    def apply(self, source: Source, progress: Progress) -> None:
        """Give a source the order that has been settled."""
        source.group(progress.grouping, self._own_share(self.state) if progress.grouping and self.state else None)
