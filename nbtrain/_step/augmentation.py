"""Notice a recipe whose `train_step` alters the batch and, for want of an `eval_step`, also evaluates."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from nbtrain._nested import tensors_in
from nbtrain._notices import Notices
from nbtrain._seeding import random_state
from nbtrain.recipes import Recipe
from nbtrain.recipes._base import users_step
from nbtrain.recipes._function import FromFunction


class AugmentationWatch:
    """Watches one evaluation for the model being given values that are not the batch's own."""

    def __init__(self, recipe: Recipe, notices: Notices) -> None:
        step = users_step(recipe)
        code = getattr(inspect.unwrap(getattr(step, "func", step)), "__code__", None)
        self._is_a_function = isinstance(recipe, FromFunction)
        is_the_users = step is not None and (code is not None or not self._is_a_function)
        knows_the_phase = code is not None and "training" in code.co_names
        self._is_watching = is_the_users and type(recipe).eval_step is Recipe.eval_step and not knows_the_phase
        self._recipe, self._notices = recipe, notices

    def watching(self, batch: Any) -> contextlib.AbstractContextManager[None]:
        return self._watching(batch) if self._is_watching else contextlib.nullcontext()

    def finish(self) -> None:
        self._is_watching = False

    @contextlib.contextmanager
    def _watching(self, batch: Any) -> Iterator[None]:
        given: list[Any] = []
        own = [tensor for tensor in tensors_in(batch) if torch.is_tensor(tensor) and not tensor.is_sparse]
        before, originals = random_state(), [tensor.clone() for tensor in own]

        def note(model: Any, *inputs: Any) -> None:
            first = next(filter(torch.is_tensor, tensors_in(inputs)), None)
            if not given and first is not None and not first.is_sparse:  # judged now: the model may work in place
                given.append(any(_is_made_from(first, *pair) for pair in zip(own, originals, strict=True)))

        hook = self._recipe.model.register_forward_pre_hook(note, with_kwargs=True)
        try:
            yield
        finally:
            hook.remove()
        # If the recipe calls the model's parts itself, only a random draw can tell.
        is_altered = not given[0] if given else random_state() != before
        if is_altered and len(own) > 1:  # without targets, altering is the task itself, as in denoising
            self.finish()
            who, remedy = f"{type(self._recipe).__name__}.train_step", "give the recipe an eval_step"
            if self._is_a_function:
                who, remedy = "The recipe's function", "alter it only if model.training"
            self._notices.once(
                f"{who} alters the batch, and also evaluates, so the scores are for altered data. Unless that is the "
                f"task, as in diffusion, {remedy}."
            )


def _is_made_from(given: torch.Tensor, own: torch.Tensor, original: torch.Tensor) -> bool:
    """Whether the model's input is a view of one of the batch's tensors, or that tensor converted or scaled."""
    if given.numel() != own.numel():
        return given._base is (own if own._base is None else own._base) and torch.equal(own, original)
    is_view = given is own or given._base is (own if own._base is None else own._base)
    if is_view and torch.equal(own, original):
        return True
    if not own.dim() or len(own) < 3:  # any two rows are a scaling of any other two
        return True
    new, old = (tensor.reshape(len(own), -1).float() for tensor in (given, original))
    new, old = ((values - values.mean(0)) / (values.std(0) + 1e-12) for values in (new, old))
    return bool(((new - old).abs() < 0.05).float().mean() > 0.99)
