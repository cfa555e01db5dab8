"""`launch`: train in several processes from a notebook."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from nbtrain._control.goals import count
from nbtrain._errors import ConfigError
from nbtrain._results import RunResult

if TYPE_CHECKING:
    from nbtrain._trainer import Trainer


def launch(
    make_trainer: Callable[[], "Trainer"], nprocs: int = 2, epochs: int | None = None, *, steps: int | None = None
) -> RunResult:
    """Call `make_trainer()` in each of `nprocs` new processes, and `fit` those trainers as one, data-parallel.

    The function, and the classes and variables that it uses, may be defined in cells. The notebook shows the usual
    panel, and the stop button saves. Any trainer can `load` the result's `checkpoint`; to go on in several
    processes, call `trainer.load()` inside the function.

    >>> def make_trainer():
    ...     return Trainer(Net(), train, valid, loss=nn.CrossEntropyLoss())
    >>> result = launch(make_trainer, nprocs=2, epochs=10)
    """
    if not callable(make_trainer):
        raise ConfigError(f"launch needs a function that builds a Trainer; got {make_trainer!r}.")
    if count("nprocs", nprocs) < 1:
        raise ConfigError("nprocs must be 1 or more; got 0.")
    if epochs is not None and steps is not None:
        raise ConfigError("Give epochs or steps, not both.")
    goal = {name: count(name, value) for name, value in (("epochs", epochs), ("steps", steps)) if value is not None}
    from nbtrain._launch.parent import supervise

    return supervise(make_trainer, nprocs, goal)
