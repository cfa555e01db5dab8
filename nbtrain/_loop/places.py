"""Keep the run's place in its epoch when the batches change. `Loop` calls these with its own `Progress`."""

from nbtrain._build import set_data
from nbtrain._build.builder import Builder
from nbtrain._build.data_edits import is_like
from nbtrain._build.parts import Parts
from nbtrain._errors import ConfigError
from nbtrain._loop.ordering import Ordering
from nbtrain._loop.progress import Progress
from nbtrain.data._sources import Source

_END = -1  # as a place: the epoch's steps are all made, and an interrupt has left its end undone
_OTHER_LENGTH = (
    "The new data has another length, so the rest of this epoch may repeat or miss samples. To avoid that, set it "
    "between epochs."
)


def follow_batch_size(train: Source | None, progress: Progress, ordering: Ordering) -> str:
    """Go on from the same sample, or as near before it as a new batch size allows. Returns a notice, or ""."""
    if train is None:
        return ""
    size, old, note = train.batch_size, progress.batch_size, ""
    progress.batch_size = size or old
    if size and old and size != old and progress.batch:
        is_used_up = not train.is_own and progress.samples == (train.samples or 0) - len(train.excluded)
        progress.batch, again = (-(-progress.samples // size), 0) if is_used_up else divmod(progress.samples, size)
        progress.samples, progress.shift, progress.place = progress.samples - again, 0, None
        note = f"The batch size changed from {old} to {size}" + (f"; {again} samples repeat." if again else ".")
    train.shift_batches(progress.epoch, progress.shift)
    ordering.apply(train, progress)
    return note


def move_to_data(new: Parts, builder: Builder, progress: Progress, ordering: Ordering) -> str:
    """Take the parts that an edit of the data has led to, and go on with the next sample. Returns a notice, or ""."""
    old, train, epoch, note = builder.parts.data, new.data.train, progress.epoch, ""
    if old.train is not None and train is not None and train is not old.train:
        ordering.apply(train, progress)
        is_same = old.edits.label == new.data.edits.label
        state = old.train.state_at(epoch, progress.batch)[:2] if is_same else [[], []]
        # A loaded run that has been waiting for its data is at the right place in it already.
        has_waited = old.is_missing and is_like(old.edits.label or builder.shelf.first, new.data.edits.label)
        is_within = progress.phase == "train" and (progress.batch or progress.place) and not has_waited
        if is_within and (old.train.is_own or train.is_own):
            raise ConfigError("Data that each rank has its own share of can be set only between two epochs.")
        if is_within and progress.place is None:  # an edit moves the batches, so the next edit cannot go by them
            is_over = train.length is not None and not old.train.has(epoch, progress.batch)
            progress.place = _END if is_over else old.train.position(epoch, progress.batch)
        if is_within and progress.place == _END:
            progress.batch, progress.shift = train.length or progress.batch, 0
        elif is_within:
            train.restore(epoch, progress.batch, state)
            progress.batch, progress.shift = train.place(epoch, progress.place or 0)
            progress.samples = progress.batch * (train.batch_size or 0) - progress.shift
            note = _OTHER_LENGTH * (old.train.samples != train.samples)
        train.restore(epoch, progress.batch, state)
        progress.batch_size = train.batch_size or progress.batch_size
        train.shift_batches(epoch, progress.shift)
    set_data.take(new, builder)
    return note
