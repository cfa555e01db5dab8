"""What a library's models expect of a trainer, beyond what a recipe can say."""

from collections.abc import Callable, Mapping
from typing import Any


class Conventions:
    """The conventions of a plain torch model, which expects nothing. A library's adapter overrides some."""

    alternates_within_batches = False  # with accumulation, every optimizer has its pass before the next batch
    steps_own_optimizers = False  # `optimize` makes the whole update
    builds_loaders_from_config = False  # so they are built again when any key of the config changes

    def as_listener(self, method: Callable[[Any], object]) -> Callable[[Any], object]:
        """One of the model's own hook methods, as a function of our trainer."""
        return method

    def follow_config(self, values: Mapping[str, Any]) -> None:
        """The user or a hook has assigned these values to `trainer.config`."""

    def on_device(self, batch: Any) -> Any:
        """The batch for the model, from one that has just been moved to the device."""
        return batch

    def before_backward(self, losses: dict[str, Any]) -> None:
        pass

    def before_clipping(self) -> None:
        pass

    def optimize(self, batch: Any, scaler: Any) -> tuple[Any, dict[str, Any]]:
        raise NotImplementedError

    def after_training_epoch(self) -> None:
        pass
