"""A line is one way that a run has gone. This tells which states and files lie on one."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nbtrain._errors import CheckpointError
from nbtrain._folder.long_history import history_in
from nbtrain._history import History
from nbtrain._loop.journal import Journal, RecordedEdit
from nbtrain._scratch import is_plain
from nbtrain._state.capturing import state_in
from nbtrain._state.snapshots import Snapshot
from nbtrain.io._format import Saved, read_checkpoint
from nbtrain.io._frozen import fill_in
from nbtrain.io._labels import Label, digest_of, label_of

_TELLING = 32  # the newest losses and edits go into a digest; a loss depends on all that came before it
_SAMPLED = 64  # values of each weight go into a signature


@dataclass
class Line:
    """What a line has recorded, and the edits that it was given."""

    history: History
    edits: list[RecordedEdit]

    @classmethod
    def of(cls, journal: Journal) -> "Line":
        return cls(journal.history._cut(journal.history._lengths()), list(journal.edits))

    @classmethod
    def in_file(cls, saved: Saved) -> "Line":
        return cls(
            History._from_state(history_in(saved)), [RecordedEdit(*entry) for entry in (saved.own or {})["inputs"]]
        )

    def up_to(self, snapshot: Snapshot) -> "Line":
        history, step = self.history._cut(snapshot.lengths), snapshot.step
        history.events = [event for event in history.events if event.step <= step]
        return Line(history, self.edits[: snapshot.edits])

    @property
    def has_changed_model(self) -> bool:
        """Whether layers or weights were changed by hand."""
        return any(edit.kind == "change" and {"layers", "weights"} & set(edit.values["others"]) for edit in self.edits)

    def before_changes_at(self, step: int, kept: int = 0) -> "Line":
        """Without the changes by hand after this step, apart from the first `kept`, and without all later edits."""
        changes = (n for n, edit in enumerate(self.edits) if edit.step >= step and edit.kind == "change")
        return Line(self.history, self.edits[: next(itertools.islice(changes, kept, None), None)])

    def passes(self, label: Label) -> bool:
        """Whether the file with this label was written on this line."""
        losses, edits = self._losses()[: label.losses], len(label.edits)
        if not label.is_ours or digest_of(losses) != label.loss_digest or self.edits[:edits] != label.edits:
            return False
        # An edit shows in the weights one step before it shows in the loss.
        return not (label.losses and len(self.edits) > edits and self.edits[edits].step < label.step)

    def digest(self, losses: int, edits: int) -> str:
        """Tells a state after so many losses and edits from those of other lines. Names of stored states hold it."""
        last = self.history["train/loss"][max(0, losses - _TELLING) : max(1, losses)]
        text = repr([last, [tuple(edit) for edit in self.edits[max(0, edits - _TELLING) : edits]]])
        return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()

    def shared(self, snapshots: Iterable[Snapshot], other: "Line") -> list[Snapshot]:
        """Those of this line's snapshots that lie on the other too, as far as the losses and edits tell."""
        losses, edits, steps = self._common_losses(other), self._common_edits(other), self.common_steps(other)
        return [
            s for s in snapshots if s.lengths.get("train/loss", 0) <= losses and s.edits <= edits and s.step <= steps
        ]

    def common_steps(self, other: "Line") -> float:
        """The last step up to which two lines are the same run; infinite if one only goes on from the other."""
        losses, edits, steps = self._common_losses(other), self._common_edits(other), self.history.steps("train/loss")
        found = [edit.step for edit in (*self.edits[edits : edits + 1], *other.edits[edits : edits + 1])]
        if losses < min(len(steps), len(other.history["train/loss"])):
            found.append(steps[losses] - 1)
        return min(found, default=float("inf"))

    def loss_at(self, step: int) -> float:
        return self.history["train/loss"][step - self.history.steps("train/loss")[0]]

    def signature(self, weights: Mapping[str, Any]) -> str:
        """Tells the state at this line's end from others of the same step. `weights` are those that it has there."""
        digest = hashlib.blake2b(self._losses().tobytes() + repr(self.edits).encode(), digest_size=8)
        plain = (t.detach() for t in weights.values() if isinstance(t, torch.Tensor) and is_plain(t))
        samples = [t.reshape(-1)[:: t.numel() // _SAMPLED + 1] for t in plain if t.is_floating_point()]
        for device in dict.fromkeys(sample.device for sample in samples):
            digest.update(torch.cat([s.float() for s in samples if s.device == device]).cpu().numpy().tobytes())
        return digest.hexdigest()

    def _common_losses(self, other: "Line") -> int:
        ours, theirs = self._losses(), other._losses()
        shared = min(len(ours), len(theirs))
        ours, theirs = ours[:shared], theirs[:shared]
        differing = np.flatnonzero((ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs)))
        return int(differing[0]) if len(differing) else shared

    def _common_edits(self, other: "Line") -> int:
        pairs = enumerate(zip(self.edits, other.edits, strict=False))
        return next((n for n, (ours, theirs) in pairs if ours != theirs), min(len(self.edits), len(other.edits)))

    def _losses(self) -> np.ndarray:
        return np.asarray(self.history["train/loss"])


def label_on(line: Line, path: Path) -> Label | None:
    """A file's label, if it is one of ours that lies on this line."""
    with contextlib.suppress(CheckpointError):
        if line.passes(label := label_of(path)):
            return label
    return None


def read_snapshot(path: Path, base_weights: Callable[[], Sequence[Mapping[str, Any]]]) -> Snapshot:
    """`base_weights` gives state dicts that may have what the file has left out."""
    saved = read_checkpoint(path, mapped=True)
    if saved.left_out:
        fill_in(saved, base_weights())
    own = saved.own or {}
    lengths = {key: len(values) for key, (_, values) in history_in(saved)["series"].items()}
    return Snapshot(state_in(saved), lengths, len(own["inputs"]))
