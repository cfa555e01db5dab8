"""Try passes of the model, and leave no trace of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn

from nbtrain._marks import PutBack, run_all
from nbtrain._objects.attributes import ObjectState
from nbtrain._objects.tensors import KeptTensors
from nbtrain._shards import abandon_pass, reshard, units_of


class Preserver:
    """It holds lists of the model's tensors, so a new one is needed when the model changes."""

    def __init__(
        self, roots: Sequence[nn.Module], recipe: Any, attributes: ObjectState, mark: Callable[[], PutBack | None]
    ) -> None:
        """`mark` covers what a library's adapter remembers."""
        self._roots, self._attributes, self._mark = roots, attributes, mark
        self._units = units_of(roots)
        reshard(self._units)
        self.tensors = KeptTensors(roots, recipe)

    def before_step(self) -> PutBack:
        """Returns what undoes the step's passes. It is cheap enough for every step."""
        self.tensors.keep()
        steps = (self._attributes.mark_step(), self._mark(), self.tensors.restore)
        return lambda: run_all(filter(None, steps))

    @contextlib.contextmanager
    def preserved(self, *, may_remember: bool = False) -> Iterator[None]:
        """Undo all that the block's passes do, apart from gradients.

        `may_remember`: unless the block fails, attributes stay as the passes leave them, as they would in a
        hand-written loop. So do buffers that are not saved, since an attribute may describe such a cache.
        """
        reshard(self._units)
        self.tensors.keep()
        self.tensors.note_versions()
        forget = [step for step in (self._attributes.mark(), self._mark()) if step is not None]
        try:
            yield
        except BaseException:
            may_remember = False
            abandon_pass(self._units)
            raise
        finally:
            reshard(self._units)
            flags = self._flags() if self.tensors.has_lost_weights() else []
            run_all(() if may_remember else forget)
            for attributes, own in flags:
                attributes.update(own)
            self.tensors.restore(leaves_caches=may_remember)

    def _flags(self) -> list[tuple[dict[str, Any], dict[str, bool]]]:
        """A flag may tell that a pass has rescaled the weights, as RWKV's does. If the weights stay so, it must too."""
        dicts = (vars(module) for root in self._roots for module in root.modules())
        return [(own, {n: v for n, v in own.items() if type(v) is bool and n[0] != "_"}) for own in dicts]
