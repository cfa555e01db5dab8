"""Promise 1: any mix of calls gives the weights and losses of one straight fit, bit for bit."""

import asyncio
import contextlib
import functools
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from nbtrain import NbtrainError, Trainer, TrainingInterrupted
from nbtrain.callbacks import EMA, Report
from nbtrain.recipes import Adversarial, Coupled, CoupledAdversarial, CyclicalKL
from support import assert_same_run, data, make, models, plain_net

STEPS = 18
WITHIN_STEPS = ["on_train_step_start", "on_before_update"]
HOOKS = ["on_epoch_start", *WITHIN_STEPS, "on_train_step_end", "on_eval_start", "on_eval_end", "on_epoch_end"]
OWN_LOSS = {"loss": None, "train": data()[0], "valid": data(13, 1)[0]}


def mixup(model, batch):
    x, y = batch
    share, order = np.random.beta(1, 1) if model.training else 1.0, torch.randperm(len(x))
    logits = model(share * x + (1 - share) * x[order])
    return share * cross_entropy(logits, y) + (1 - share) * cross_entropy(logits, y[order])


KINDS = {
    "supervised": lambda: {"metrics": ["accuracy"], "run_eval_steps": 4},
    "coupled": lambda: {"model": models.Autoencoder, "recipe": Coupled(), **OWN_LOSS},
    "adversarial": lambda: {"model": models.GAN, "recipe": Adversarial(), **OWN_LOSS},
    "alternating": lambda: {"model": models.GAN, "recipe": Adversarial(order="alternating"), **OWN_LOSS},
    "three groups": lambda: {"model": models.VAEGAN, "recipe": CoupledAdversarial(), **OWN_LOSS},
    "cyclical": lambda: {"model": models.VAE, "recipe": CyclicalKL(n_cycles=2, target_kl=0.3), **OWN_LOSS},
    "coqui": lambda: {"model": functools.partial(models.CoquiStyle, optimizers=2), "loss": None},
    "function": lambda: {"recipe": mixup, "loss": None},
    "fine-tuning": lambda: {
        "lr": {"0": 0.003, "": 0.01},
        "warmup_steps": 4,
        "scheduler": "linear_decay",
        "lr_scheduler_params": {},
        "metrics": ["f1"],
        "extra_eval": {"other": data(20, 2)},
        "eval_batches": 2,
        "hparams": {"width": 8},
        "callbacks": [EMA(0.8), Report(lambda values, step: None, 2)],
    },
}
OTHER_DATA = [data(44, 3), DataLoader(TensorDataset(*data(30, 4)), 6, shuffle=True)]


class Saboteur:
    """Pauses or interrupts at the next firing of a hook, and draws random numbers as it goes."""

    def __init__(self):
        self.plan, self.edits = None, []
        for hook in HOOKS:
            setattr(self, hook, functools.partial(self.fire, hook))

    def fire(self, hook, trainer):
        torch.rand(1)
        while self.edits and self.edits[0][:2] == (trainer.total_steps_done, hook):
            trainer.set(**self.edits.pop(0)[2])
        if self.plan and self.plan[0] == hook and not trainer.replaying:
            action, self.plan = self.plan[1], None
            action(trainer)


def raise_interrupt(trainer):
    raise KeyboardInterrupt


class Walk:
    """Random calls on the way to STEPS. `edits` are those on the present line: (step, moment, values or "skip")."""

    def __init__(self, seed, build, edits_more):
        self.edits_more = edits_more
        self.chance, self.saboteur, self.build = random.Random(seed), Saboteur(), build
        self.edits, self.edits_of_branches = [], []
        self.oldest = 0  # a new trainer reaches back to the oldest file
        self.take(build(callbacks=[self.saboteur]))

    def take(self, trainer):
        """The seed, and not the machine's speed, decides where snapshots fall."""
        pace = self.chance.choice([0, 0.012, 0.03, 0.06])  # seconds a step: a snapshot never, or every 5, 2 or 1 steps
        trainer._engine.snapshots.clock = lambda: pace * trainer.total_steps_done
        self.trainer = trainer

    @property
    def left(self):
        return STEPS - self.trainer.total_steps_done

    def wander(self):
        actions = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(16):
            with contextlib.suppress(TrainingInterrupted):
                self.chance.choice([*actions, self.do_sabotage, self.do_rewind])()
            self.saboteur.plan = None
        self.trainer.fit(steps=self.left)

    def do_step(self):
        self.trainer.step(min(self.left, self.chance.randint(1, 4)))

    def do_epoch(self):
        if self.left >= (12 if self.edits_more else 5):
            self.chance.choice([self.trainer.run_epoch, functools.partial(self.trainer.fit, 1)])()

    def do_eval(self):
        self.trainer.eval()
        self.trainer.predict(data()[0])

    def do_sabotage(self):
        ways = [Trainer.pause, Trainer.stop, raise_interrupt, lambda _: signal.raise_signal(signal.SIGINT)]
        self.saboteur.plan = self.chance.choice(HOOKS), self.chance.choice(ways)
        self.trainer.fit(steps=min(self.left, 7))

    def do_reload(self):
        path, trainer = self.trainer.save(), self.build(callbacks=[self.saboteur], training_seed=...)
        for other in OTHER_DATA if self.edits_more else ():  # files do not hold data
            trainer.set(train_data=other)
        trainer.load(path)
        self.take(trainer)
        self.oldest = min(int(file.name.split(".")[0][11:]) for file in path.parent.glob("checkpoint_*"))
        self.edits_of_branches = []

    def do_draw(self):
        torch.manual_seed(self.chance.randrange(99)), np.random.rand(3), random.random()

    def do_find_lr(self):
        self.trainer.find_lr(1e-4, 0.1, steps=10)

    def some_edit(self):
        chance, lr = self.chance, self.chance.uniform(0.001, 0.02)
        rows = chance.sample(range(30), chance.choice([0, 2, 6]))
        more = [{"lr": {chance.choice(["0", "0.bias", "2"]): lr}}, {"batch_size": chance.choice([4, 6, 10])}]
        more += [{"exclude": rows}, {"train_data": chance.choice(OTHER_DATA), "exclude": rows}]
        return chance.choice([{"lr": lr}, *more]) if self.edits_more else {"lr": lr}

    def do_edit(self):
        """Wherever the last call has ended, though that be within an epoch's end."""
        self.edits.append((self.trainer.total_steps_done, "cell", self.some_edit()))
        self.trainer.set(**self.edits[-1][2])

    def do_edit_from_a_hook(self):
        hook, values = self.chance.choice(HOOKS), self.some_edit()

        def edit(trainer):
            self.edits.append((trainer.total_steps_done, hook, values))
            trainer.set(**values)

        self.saboteur.plan = hook, edit
        self.trainer.step(min(self.left, 5))

    def do_skip(self):
        self.trainer.step(0)
        with contextlib.suppress(NbtrainError):  # the epoch has no batch left
            self.trainer.skip_batch()
            self.edits.append((self.trainer.total_steps_done, "cell", "skip"))

    def do_background(self):
        async def in_a_notebook():
            self.saboteur.plan = self.chance.choice(HOOKS), Trainer.pause
            self.trainer.start(steps=min(self.left, self.chance.randint(1, 6)))
            if self.chance.random() < 0.2:
                self.trainer.step(0)  # takes over
            while self.trainer.status == "running":
                self.trainer.eval()
                await asyncio.sleep(0.002)
            assert self.trainer.error is None

        asyncio.run(in_a_notebook())

    def do_rewind(self):
        target = self.chance.randint(self.oldest, self.trainer.total_steps_done)
        for _ in range(self.chance.randint(1, 2)):
            if target != self.trainer.total_steps_done:
                self.edits_of_branches.append(self.edits)
                self.edits = [edit for edit in self.edits if edit[0] + (edit[1] in WITHIN_STEPS) <= target]
            self.trainer.rewind(target)
            assert self.trainer.total_steps_done == target
            self.trainer.step(min(STEPS - target, 2))

    def do_switch(self):
        if self.edits_of_branches:
            index = self.chance.randrange(-len(self.edits_of_branches), 0)  # those from before a reload come first
            left, self.edits = self.edits, list(self.edits_of_branches.pop(index))
            self.edits_of_branches.append(left)
            self.trainer.switch(index)


def check(seed, kind, edits_more=False, **settings):
    def build(**more):
        schedule = {
            "scheduler": "exponential",
            "lr_scheduler_params": {"gamma": 0.8},
            "epochs": 4,
            "save_n_checkpoints": 99,
        }
        own = KINDS[kind]()
        more["callbacks"] = own.get("callbacks", []) + more["callbacks"]
        return make(**{**schedule, **own, **settings, **more})

    walk, saboteur = Walk(seed, build, edits_more), Saboteur()
    walk.wander()
    reference = build(save_checkpoints=False, callbacks=[saboteur])
    for step, moment, value in walk.edits:
        if moment == "cell":
            reference.step(step - reference.total_steps_done)
            reference.skip_batch() if value == "skip" else reference.set(**value)
        else:
            saboteur.edits.append((step, moment, value))
    reference.fit(steps=STEPS - reference.total_steps_done)
    assert_same_run(walk.trainer, reference)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NBTRAIN_WALKS", 25))))
def test_any_mix_of_calls_equals_one_fit(seed):
    check(seed, "supervised")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("seed", "settings"),
    [(100, {}), (101, {"grad_accum_steps": 2}), (102, {"precision": "bf16"})],
    ids=["plain", "accumulated", "bf16"],
)
@pytest.mark.slow
def test_for_every_recipe(kind, seed, settings):
    check(seed + 10 * list(KINDS).index(kind), kind, **settings)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NBTRAIN_WALKS", 20))))
@pytest.mark.slow
def test_with_edits_of_the_data_and_of_rates_by_submodule(seed):
    kind = ["supervised", "fine-tuning", "function"][seed % 3]
    check(1000 + seed, kind, edits_more=True, model=plain_net, eval_batch_size=8, epochs=9)
