"""Make an update whole or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from nbtrain._hardware.devices import Hardware
from nbtrain._nested import deep_copy
from nbtrain._signals import signals
from nbtrain._step.averaging import Exchange
from nbtrain._step.groups import Group, alternate
from nbtrain._step.layers import LayerWatch
from nbtrain._step.objective import Objective
from nbtrain._step.undo import Undo
from nbtrain._step.update import EmptyBatch, Observer, Update, Window


class Updater:
    """It holds lists of the model's tensors, so a new one is needed when the model changes."""

    def __init__(self, objective: Objective, groups: Sequence[Group], hardware: Hardware) -> None:
        self._objective, self._groups, self._hardware = objective, groups, hardware
        self._undo = Undo(objective.modules(), objective.recipe)
        self._exchange = Exchange(hardware.ranks) if hardware.ranks.size > 1 else None
        self.layers = LayerWatch(objective.model)
        self.parameters = list(
            dict.fromkeys([*objective.model.parameters(), *(p for g in groups for p in g.parameters)])
        )
        # These groups' weights change before the step is known to be good, so they are copied first.
        self._early: Sequence[Group] = groups[:-1] if alternate(objective.recipe, groups) else ()
        if objective.conventions.steps_own_optimizers or (groups and groups[-1].needs_closure):
            self._early = groups

    def update(self, window: Window, number: int, seed: Callable[[], None], before: Callable[[], None]) -> Update:
        """Make step `number`. `seed` seeds its random draws, and `before` is called when gradients are final."""
        objective, hardware = self._objective, self._hardware

        def attempt(reads_weights: bool) -> Update:
            update = Update(objective, self._groups, hardware, number, reads_weights=reads_weights)
            self._attempt(update, window, seed, before)
            return update

        try:
            # To read each batch's weight would be to wait for the accelerator. So none is read, and in the rare case
            # that one was 0, the step is made again with reading.
            update = attempt(not hardware.accelerators or bool(self._early) or hardware.ranks.size > 1)
        except EmptyBatch:
            update = attempt(True)
        scaler = objective.precision.scaler
        if scaler is not None and update.norms:
            scaler.update()
        if hardware.ranks.size > 1:
            hardware.ranks.follow_first(objective.model.buffers())
        return update

    def rehearse(self, window: Window, number: int, seed: Callable[[], None], observer: Observer) -> Update:
        """Make the passes of step `number`, and undo all but its gradients."""
        update = Update(self._objective, self._groups, self._hardware, number, reads_weights=True)
        update.observer, update.spared = observer, [group for group in self._groups if group not in self._early]
        self._attempt(update, window, seed, lambda: None)
        return update

    def _attempt(self, update: Update, window: Window, seed: Callable[[], None], before: Callable[[], None]) -> None:
        backup = _Backup(self._early) if self._early else None
        self._undo.keep()
        forget = self._objective.conventions.mark()

        def start_pass_again() -> None:
            self._undo.restore_all_but_trainable()
            seed()

        stands = False
        try:
            signals.abandonable = self._hardware.ranks.size == 1  # the other ranks would wait for ever
            for parameter in self.parameters:
                parameter.grad = None
            if self._exchange is not None:
                is_ordinary = len(self._groups) == 1 and not self._early and update.observer is None
                self._exchange.begin(self._groups[0] if is_ordinary else None)
                update.exchange = self._exchange
            seed()
            update.make(window, before, seed, start_pass_again, is_backed_up=backup is not None)
            signals.abandonable, stands = False, update.observer is None
        finally:
            signals.abandonable = False
            if not stands:
                self._undo.restore()
                if forget is not None:
                    forget()
                if backup is not None:
                    backup.restore()
                scaler = self._objective.precision.scaler
                if scaler is not None and update.has_gradients:
                    scaler.update(scaler.get_scale())  # forget that gradients were unscaled


class _Backup:
    """The weights and optimizer state of some groups."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._weights = [(p, p.detach().clone()) for group in groups for p in group.parameters]
        self._states: list[Any] = [(g.optimizer, deep_copy(g.optimizer.state_dict(), to_cpu=False)) for g in groups]

    def restore(self) -> None:
        with torch.no_grad():
            for parameter, before in self._weights:
                parameter.copy_(before)
        for optimizer, state in self._states:
            optimizer.load_state_dict(state)
