"""`check`: experiments on the model, the loss and the data. One false alarm teaches users to ignore the rest."""

from collections.abc import Callable

from torch import nn

from nbtrain._build.builder import Builder
from nbtrain._control.rewind.visiting import Visits
from nbtrain._debug.bench import kept_attributes
from nbtrain._debug.checks import data, evaluating, learning, passes, weights
from nbtrain._debug.checks.lab import CannotCheck, Lab
from nbtrain._debug.findings import Finding, Findings
from nbtrain._errors import ConfigError
from nbtrain._loop.loop import Loop

Check = Callable[[Lab], list[Finding]]

_OF_DATA: dict[str, Check] = {"extreme values in the data": data.extreme_values, "leaks": data.leaks}
_OF_MODEL: dict[str, Check] = {
    "labels": passes.labels,
    "finite values": passes.finite_values,
    "what the loss is given": passes.activations,
    "the scale of the inputs": passes.input_scale,
    "dead units": passes.dead_units,
    "randomness in eval mode": evaluating.randomness,
    "mixing of samples": evaluating.mixing,
    "whether it has learnt": learning.signal,
    "unregistered layers": weights.unregistered,
    "gradients and updates": weights.gradients_and_updates,  # last, since it trains
    "divergence": learning.divergence,
}


def check(builder: Builder, loop: Loop, visits: Visits, before_batch: Callable[[], None]) -> Findings:
    parts = builder.parts
    if parts.data.train is None:
        raise ConfigError("check needs training data. Pass train_data to Trainer.")
    is_lazy = any(map(nn.parameter.is_lazy, (*parts.objective.model.parameters(), *parts.objective.model.buffers())))
    checked, unchecked = [], {"the model": "its lazy layers need a first step"} if is_lazy else {}
    with visits.staying("checking"), loop.journal.holding(), kept_attributes(parts):
        lab = Lab(parts, loop, before_batch)
        try:
            for name, one in (_OF_DATA if is_lazy else _OF_MODEL | _OF_DATA).items():
                try:
                    lab.findings += one(lab)
                    checked.append(name)
                except CannotCheck as reason:
                    unchecked[name] = str(reason)
                except Exception as error:  # an experiment may ask more of a model than training does
                    unchecked[name] = f"it raised {type(error).__name__}: {str(error)[:200]}"
        finally:
            lab.close()
    if lab.failure is not None and not lab.findings:
        raise lab.failure
    scope = f"Checked: {', '.join(checked) or 'nothing'}."
    by_reason = {why: ", ".join(name for name in unchecked if unchecked[name] == why) for why in unchecked.values()}
    if by_reason:
        scope += " Not checked: " + "; ".join(f"{names} ({why})" for why, names in by_reason.items()) + "."
    return Findings(parts.hardware.ranks.gather(lab.findings)[0], scope)
