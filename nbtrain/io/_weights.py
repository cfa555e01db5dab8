"""Move weights between a model and a file, whatever wrappers either side had."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nbtrain._errors import CheckpointError, some
from nbtrain._nested import deep_copy, uncompiled, unwrap
from nbtrain._scratch import copy_aside


def weights_of(model: nn.Module) -> dict[str, Any]:
    """The model's state dict, without wrapper prefixes. It aliases the live tensors."""
    state = unwrap(model).state_dict()
    if not any("_orig_mod" in name for name in state):
        return state
    renamed: Any = OrderedDict((uncompiled(name), value) for name, value in state.items())
    metadata = getattr(state, "_metadata", {})
    renamed._metadata = {uncompiled(name): value for name, value in metadata.items()}
    return renamed


@dataclass
class Match:
    """How a file's weights fit a model. `fitting` is keyed by the model's own names."""

    fitting: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    misshapen: list[str]

    @property
    def problems(self) -> str:
        """What does not fit, or "" when all does."""
        kinds = {"Missing from the file": self.missing, "Not in the model": self.unexpected}
        kinds["Different shapes"] = self.misshapen
        return " ".join(f"{kind}: {some(names, 20)}." for kind, names in kinds.items() if names)

    def require_all(self, path: Path) -> None:
        """Raise unless every name and shape fits."""
        if self.problems:
            raise CheckpointError(
                f"{path} does not fit the model. {self.problems} "
                "To take only the weights that fit, use trainer.restore_model(path, strict=False)."
            )


def match_weights(model: nn.Module, weights: Mapping[str, Any]) -> Match:
    """Compare names and shapes, changing nothing. A weight that is `...` fits any shape."""
    own = {uncompiled(name): (name, value) for name, value in unwrap(model).state_dict().items()}
    theirs = {uncompiled(name): value for name, value in weights.items()}
    # A model may have a child that really is called "module", so the prefix goes only if that fits better.
    candidates = [theirs]
    while theirs and all(name.startswith("module.") for name in theirs):
        candidates.append(theirs := {name.removeprefix("module."): value for name, value in theirs.items()})
    theirs = max(reversed(candidates), key=lambda candidate: len(own.keys() & candidate.keys()))

    match = Match(OrderedDict(), [], [name for name in theirs if name not in own], [])
    for name, (own_name, value) in own.items():
        if name not in theirs:
            if not name.endswith("num_batches_tracked"):  # torch 0.4 had none
                match.missing.append(name)
        elif name.endswith("_extra_state"):  # it may have any form, and is handed over where weights are copied in
            match.fitting[own_name] = deep_copy(theirs[name])
        elif theirs[name] is ... or _shape(value) in (None, _shape(theirs[name])):
            match.fitting[own_name] = theirs[name]
        else:
            match.misshapen.append(f"{name} is {_shape(theirs[name])} in the file and {_shape(value)} in the model")
    vars(match.fitting).update(getattr(weights, "__dict__", {}))
    return match


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) else None


def put_weights(model: nn.Module, match: Match, path: Path) -> None:
    """Load the weights that fit, all or none."""
    inner = unwrap(model)
    before = copy_aside({k: v for k, v in inner.state_dict().items() if not nn.parameter.is_lazy(v)})
    try:
        inner.load_state_dict(match.fitting, strict=False)
    except Exception as error:
        inner.load_state_dict(before, strict=False)
        raise CheckpointError(f"The model refused the weights in {path}: {error}") from error
