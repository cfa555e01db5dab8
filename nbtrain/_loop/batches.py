"""Which batches a step has. Where each rank has data of its own, an epoch lasts until the last rank has run out."""

from typing import Any

from nbtrain._build.parts import Parts
from nbtrain._loop.progress import Progress
from nbtrain._step.update import Window


def has_batch(parts: Parts, epoch: int, index: int) -> bool:
    if (source := parts.data.train) is None:
        return False
    return parts.hardware.ranks.any(source.has(epoch, index)) if source.is_own else source.has(epoch, index)


def next_window(parts: Parts, progress: Progress) -> tuple[Window, int]:
    """This rank's batches of the next step, and by how many batches the step moves the position."""
    source, ranks, epoch, first = parts.data.train, parts.hardware.ranks, progress.epoch, progress.batch
    window, count, most = list[tuple[Any, int]](), 0, parts.batches_per_step
    if source is None:
        return window, count
    parts.objective.conventions.first_batch = first // source.stride
    source.visit(epoch, first)
    while count < most and source.has(epoch, first + count):
        if count % source.stride == ranks.rank % source.stride:
            batch, samples = source.read(epoch, first + count)
            window.append((source.pinned(batch, parts.hardware.device), samples))
        count += 1
    return window, int(max(ranks.gather_numbers([count]))[0]) if source.is_own else count


def samples_in(parts: Parts, window: Window, count: int) -> int:
    """A step's samples. Their number is part of the position, which all ranks must agree on."""
    source = parts.data.train
    if source is not None and source.is_own:
        return count * (source.batch_size or 0)
    usual = (source and source.batch_size) or 0  # for a batch that is None
    return sum([samples or usual for _, samples in window]) * count // max(1, len(window))


def states_of_ranks(parts: Parts, progress: Progress) -> list[Any] | None:
    """The state of each rank's own data, if it has one. Rank 0 keeps them, so that it can save without the others."""
    if (source := parts.data.train) is None or not (source.is_own and source.keeps_state):
        return None
    return parts.hardware.ranks.gather(source.state_at(progress.epoch, progress.batch))
