"""What `inspect` returns."""

import html
from dataclasses import dataclass
from typing import Any

from nbtrain._debug.findings import Finding, as_plain_html
from nbtrain._debug.samples import Samples
from nbtrain._results import Layers, layers_as_html

_SHOWN = 8


@dataclass(repr=False, eq=False)
class Inspection:
    """One step, made again under instruments.

    Attributes:
        step: Its number, as in the history.
        loss: As it was measured before the update; NaN if the step raised before it had one.
        batch: As the model was given it. With accumulation, the last of the step's, or the one that failed.
        layers: For each layer, those that it has of "activation_mean", "activation_std", "weight_norm", "grad_norm" and
            "update_norm".
        findings: Why the loss is high or not finite. An ordinary step has none.
        samples: All of the step's, highest loss first, each with its row in the dataset as `index`.
    """

    __module__ = "nbtrain"

    step: int
    loss: float
    batch: Any
    layers: Layers
    findings: list[Finding]
    samples: Samples
    _note: str = ""

    def _headline(self) -> str:
        note = self._note or ("" if self.findings else "Nothing is unusual about it.")
        return f"Step {self.step}: loss {self.loss:.4g}. {note}".rstrip()

    def __repr__(self) -> str:
        return "\n".join([self._headline(), *map(repr, self.findings)])

    def _repr_html_(self) -> str:
        count = f"The {min(_SHOWN, len(self.samples))} highest losses of {len(self.samples)} samples:"
        parts = [f"<b>{html.escape(self._headline())}</b>", *(finding._repr_html_() for finding in self.findings)]
        parts += [f"<div>{count}</div>", self.samples[:_SHOWN]._repr_html_()] if self.samples else []
        parts.append(f"<details><summary>Layers</summary>{layers_as_html(self.layers)}</details>")
        return as_plain_html("".join(parts))
