"""pythae's models."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from nbtrain._compat.conventions import Conventions
from nbtrain._errors import DatasetError
from nbtrain._nested import comes_from, sketch, unwrap

# The recipe for each model that pythae trains with several optimizers.
_RECIPES = {
    "RAE_L2": "coupled",
    "PIWAE": "coupled",
    "Adversarial_AE": "adversarial",
    "FactorVAE": "adversarial",
    "VAEGAN": "coupled_adversarial",
}


class PythaeConventions(Conventions):
    def __init__(self, model: nn.Module) -> None:
        self._model: Any = unwrap(model)

    def after_training_epoch(self) -> None:
        self._model.update()


def is_pythae(model: nn.Module) -> bool:
    return comes_from(unwrap(model), "pythae")


def recipe_name(model: nn.Module) -> str:
    kinds = type(unwrap(model)).__mro__
    return next((_RECIPES[kind.__name__] for kind in kinds if kind.__name__ in _RECIPES), "supervised")


def as_dict(batch: Any) -> Any:
    """A batch as the one dict that such a model's `forward` takes."""
    if isinstance(batch, Mapping):
        if "data" not in batch:
            raise DatasetError(f"A pythae model needs the key 'data', but a batch is {sketch(batch)}.")
        return batch
    return dict(zip(("data", "labels"), batch if isinstance(batch, tuple | list) else [batch], strict=False))
