"""Notice a recipe whose `train_step` alters the batch and, for want of an `eval_step`, also evaluates."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from nbtrain._nested import tensors_in
from nbtrain._seeding import random_state
from nbtrain.recipes import Recipe


class AugmentationWatch:
    """`found` is set once the model has been given values that are not the batch's own."""

    def __init__(self, recipe: Recipe) -> None:
        step = type(recipe).train_step
        code = getattr(inspect.unwrap(step), "__code__", None)
        is_the_users = not step.__module__.startswith("nbtrain.")
        knows_the_phase = code is not None and "training" in code.co_names
        self.is_needed = is_the_users and type(recipe).eval_step is Recipe.eval_step and not knows_the_phase
        self.found = False
        self._model = recipe.model

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        given: list[Any] = []
        before = random_state()
        handle = self._model.register_forward_pre_hook(lambda _, *inputs: given.append(inputs), with_kwargs=True)
        try:
            yield
        finally:
            handle.remove()
        if not given:  # the recipe calls the model's parts itself, so only a random draw can tell
            self.found |= random_state() != before
        elif (first := next(filter(torch.is_tensor, tensors_in(given[0])), None)) is not None:
            own = [tensor for tensor in tensors_in(batch) if torch.is_tensor(tensor)]
            self.found |= not any(_shares_values(first, tensor) for tensor in own)


def _shares_values(given: torch.Tensor, own: torch.Tensor) -> bool:
    """Whether one is a view of the other, or a copy in another dtype."""
    if given.is_sparse or own.is_sparse:
        return given is own
    is_view = given is own or given._base is (own if own._base is None else own._base)
    return is_view or (given.numel() == own.numel() and torch.equal(given.flatten(), own.flatten().to(given)))
