"""A picture of the user's own, live beside the curves."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nbtrain._errors import ConfigError
from nbtrain._nested import sketch
from nbtrain.callbacks._base import Callback, positive


class Preview(Callback):
    """Show a picture of yours in the panel: samples, a decision boundary, a confusion matrix.

    `fn(trainer, ax)` draws on matplotlib axes. Or `fn(trainer)` returns a figure, an image, or a batch of images as
    an array or tensor; or text, as one string or a list of them. It runs in eval mode, without gradients and always
    under the same seed, so that it cannot disturb training and its random samples hold still. It is drawn at most
    every `every_steps` steps, less often when drawing would slow training, and never without a panel. With `tab=True`
    it gets a wide tab of its own.

    Examples:
        >>> def samples(trainer):
        ...     return trainer.model.decoder(torch.randn(16, 2, device=trainer.device)).view(16, 8, 8)
        >>> Preview(samples, every_steps=50)
    """

    def __init__(
        self, fn: Callable[..., Any], every_steps: int = 1, *, name: str | None = None, tab: bool = False
    ) -> None:
        if not callable(fn):
            raise ConfigError(f"Preview needs a function of the trainer; got {fn!r}.")
        self._fn, self._every_steps, self._tab = fn, positive("every_steps", every_steps) or 1, tab
        self._name = name or getattr(fn, "__name__", "<lambda>").replace("<lambda>", "preview")
        parameters = inspect.signature(fn).parameters.values()
        self._arguments = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)

    def _draw(self, trainer: Any, figure: Any) -> Any:
        """For the panel. It may return another figure to show, or text."""
        ax = figure.add_subplot()
        ax.set_title(f"{self._name}, step {trainer.total_steps_done}")
        result = self._fn(*(trainer, ax)[: self._arguments])
        if self._arguments > 1:
            return None
        texts = [result] if isinstance(result, str) else result
        if isinstance(texts, list | tuple) and all(isinstance(text, str) for text in texts):
            return "\n\n".join([ax.get_title(), *texts])
        if hasattr(result, "savefig") or hasattr(result, "figure"):
            return result if hasattr(result, "savefig") else result.figure
        ax.imshow(_as_image(result), cmap="gray", interpolation="nearest")
        ax.set_axis_off()
        return None


def _as_image(result: Any) -> np.ndarray:
    """One image of shape (h, w) or (h, w, 3). A batch is laid out as a grid."""
    image = result.detach().float().cpu().numpy() if isinstance(result, torch.Tensor) else np.asarray(result)
    if image.ndim not in (2, 3, 4) or image.dtype.kind not in "biuf":
        raise ConfigError(
            f"A Preview function returned {sketch(result)}; expected a figure, an image, a batch of images or text. "
            "To draw instead, take (trainer, ax)."
        )
    if image.ndim == 2 or (image.ndim == 3 and (image.shape[-1] in (3, 4) or image.shape[0] == 3)):
        image = image[None]
    if image.ndim == 4 and image.shape[1] in (1, 3):
        image = image.transpose(0, 2, 3, 1)
    image = np.nan_to_num(image.reshape(*image.shape[:3], -1).astype(float))
    image = (image - image.min()) / (np.ptp(image) or 1)
    zoom = max(1, 48 // max(image.shape[1:3]))  # so that the lines between tiny images are thin
    image = image.repeat(zoom, 1).repeat(zoom, 2)
    columns = math.ceil(math.sqrt(len(image)))
    image = np.pad(image, [(0, -len(image) % columns), (0, 1), (0, 1), (0, 0)], constant_values=0.5)
    grid = np.vstack([np.hstack(list(row)) for row in image.reshape(-1, columns, *image.shape[1:])])[:-1, :-1]
    return grid[..., 0] if grid.shape[-1] == 1 else grid
