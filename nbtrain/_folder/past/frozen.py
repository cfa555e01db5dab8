"""Stored states leave out the frozen weights that the run still has. Once those change, they are stored once."""

import contextlib
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from nbtrain._driving.engine import Engine
from nbtrain._errors import CheckpointError
from nbtrain._folder.base import frozen_weights
from nbtrain._folder.past import states
from nbtrain._internals import version_of
from nbtrain._nested import uncompiled, unwrap
from nbtrain._scratch import is_plain
from nbtrain._state.snapshots import Snapshot
from nbtrain.io._finding import model_files
from nbtrain.io._format import read_checkpoint
from nbtrain.io._frozen import digests
from nbtrain.io._weights import weights_of

Digests = dict[str, str]  # by the weights' names
_SAMPLED = 16  # values of a live weight tell whether it was written through `.data`


class FrozenWeights:
    """A digest reads every byte, so each is remembered for as long as its tensor seems unchanged."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._of_copies = WeakIdKeyDictionary()
        self._of_live: dict[str, tuple[object, str | None]] = {}
        self._in_files: dict[Path, Digests] = {}

    def to_leave_out(self, snapshot: Snapshot) -> Digests:
        live, copies = self._live(frozen_weights(self._engine.parts.objective.model)), snapshot.state["model"]
        for name in (name for name in live if torch.is_tensor(copies.get(name))):
            if copies[name] not in self._of_copies:
                self._of_copies[copies[name]] = digests({name: copies[name]}).get(name)
        return {name: one for name, one in live.items() if name in copies and self._of_copies.get(copies[name]) == one}

    def _live(self, weights: Mapping[str, Any]) -> Digests:
        stepped, step = self._stepped(), self._engine.loop.progress.step
        for name, tensor in weights.items():
            if not torch.is_tensor(tensor):
                continue
            sample = tensor.reshape(-1)[:: tensor.numel() // _SAMPLED + 1].tolist() if is_plain(tensor) else None
            sign = (0 if tensor.is_inference() else version_of(tensor), repr(sample), name in stepped and step)
            if self._of_live.get(name, (None,))[0] != sign:
                self._of_live[name] = sign, digests({name: tensor}).get(name)
        return {name: digest for name in weights if (digest := self._of_live.get(name, (None, None))[1])}

    def _stepped(self) -> set[str]:
        """The weights that train, or have. A fused update raises no version, and may miss the sampled values."""
        parts = self._engine.parts
        known = {parameter for group in parts.groups for parameter in getattr(group.optimizer, "state", None) or ()}
        named = unwrap(parts.objective.model).named_parameters(remove_duplicate=False)
        return {uncompiled(name) for name, parameter in named if parameter.requires_grad or parameter in known}

    def listed_in(self, path: Path) -> Digests:
        """Those that a state's file has left out, or that a file of frozen weights holds."""
        if path not in self._in_files:
            self._in_files[path] = {}
            with contextlib.suppress(CheckpointError):
                self._in_files[path] = states.read(path, "frozen", peek=True)["frozen"]
        return self._in_files[path]

    def note_written(self, path: Path, left_out: Digests) -> None:
        self._in_files[path] = left_out

    def lacking(self, paths: Iterable[Path], home: Path) -> Digests:
        """What these states have left out, and neither the model nor a file of frozen weights has now."""
        wanted = {pair for path in paths for pair in self.listed_in(path).items()}
        wanted -= {pair for path in states.frozen_files_in(home) for pair in self.listed_in(path).items()}
        weights = weights_of(self._engine.parts.objective.model) if wanted else {}
        return dict(wanted - self._live({name: weights.get(name) for name, _ in wanted}).items())

    def found(self, lacking: Digests, home: Path) -> dict[str, Any]:
        weights: dict[str, Any] = {}
        for source in self.sources(home):
            has = digests({name: source.get(name) for name in lacking if name not in weights})
            weights |= {name: source[name] for name, digest in has.items() if digest == lacking[name]}
            if len(weights) == len(lacking):
                break
        return weights

    def write(self, weights: dict[str, Any], lacking: Digests, home: Path) -> None:
        path = home / states.FOLDER / f"{secrets.token_hex(6)}.frozen"
        states.write(path, {"frozen": {name: lacking[name] for name in weights}, "weights": weights})

    def sources(self, home: Path) -> Iterator[Mapping[str, Any]]:
        """State dicts that may hold frozen weights as they once were. Files are opened only as they are needed."""
        yield from self._engine.snapshots.base_weights()
        for path in states.frozen_files_in(home):
            with contextlib.suppress(CheckpointError):
                yield states.read(path, "weights")["weights"]
        for path in model_files(home):
            with contextlib.suppress(CheckpointError):
                yield read_checkpoint(path, peek=True).weights
