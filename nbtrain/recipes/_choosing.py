"""Find the recipe for a run: the one given, the one named, or the one that the model's kind calls for."""

import inspect
from typing import Any

from torch import nn

from nbtrain._compat import pythae
from nbtrain._compat.conventions import Conventions
from nbtrain._compat.coqui import implemented
from nbtrain._compat.lightning.modules import is_module
from nbtrain._config import TrainerConfig
from nbtrain._errors import ConfigError, unknown
from nbtrain._nested import sketch, unwrap
from nbtrain.recipes._base import Recipe
from nbtrain.recipes._coqui import CoquiModel
from nbtrain.recipes._cyclical import CyclicalKL
from nbtrain.recipes._function import FromFunction
from nbtrain.recipes._grouped import Adversarial, Coupled, CoupledAdversarial
from nbtrain.recipes._lightning import LightningModel

_BY_NAME: dict[str, type[Recipe]] = {
    "supervised": Recipe,
    "coupled": Coupled,
    "adversarial": Adversarial,
    "coupled_adversarial": CoupledAdversarial,
    "cyclical_kl": CyclicalKL,
}


def asked_for(given: Any, config: TrainerConfig) -> Recipe | None:
    """The recipe that the argument or the config asks for, if either does."""
    if isinstance(given, Recipe):
        return given
    if given is None and config.recipe is not None:
        names = {name.replace("_", ""): kind for name, kind in _BY_NAME.items()}
        given = names.get(config.recipe.replace("_", ""))
        if given is None:
            raise unknown("recipe", config.recipe, _BY_NAME)
    if given is None:
        return None
    if callable(given) and not isinstance(given, type):
        return FromFunction(given)
    if not (isinstance(given, type) and issubclass(given, Recipe)):
        raise ConfigError(f"recipe must be a name, a Recipe or a subclass of it, or a function; got {sketch(given)}.")
    return _built(given, config)


def for_model(model: nn.Module, config: TrainerConfig) -> Recipe:
    """The recipe for a model that was given none."""
    if is_module(unwrap(model)):
        return _built(LightningModel, config)
    if pythae.is_pythae(model):
        return _built(_BY_NAME[pythae.recipe_name(model)], config)
    return _built(CoquiModel if implemented(model, "train_step") or implemented(model, "optimize") else Recipe, config)


def conventions_for(recipe: Recipe) -> Conventions:
    """For a recipe that has its model. An adapter for a library's models is both."""
    if isinstance(recipe, Conventions):
        return recipe
    return pythae.PythaeConventions(recipe.model) if pythae.is_pythae(recipe.model) else Conventions()


def default_target(recipe: Recipe) -> str:
    """What picks the best model when the settings do not say."""
    return "elbo_loss" if isinstance(recipe, CyclicalKL) else "loss"


def _built(kind: type[Recipe], config: TrainerConfig) -> Recipe:
    parameters = inspect.signature(kind).parameters
    for name in config.recipe_params:
        if name not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            raise unknown(f"option of the recipe {kind.__name__}:", name, parameters)
    return kind(**config.recipe_params)
