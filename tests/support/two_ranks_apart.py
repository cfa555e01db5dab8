"""Run by two processes at once, whose clocks, disks and data differ."""

import itertools
import signal
import time
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset, TensorDataset

from nbtrain import CheckpointError, ConfigError, DatasetError, NbtrainError, TrainingInterrupted
from nbtrain._driving.commands import Evaluate
from nbtrain._folder import saving
from nbtrain._ui.previews import Previews
from nbtrain.callbacks import Checkpoint, Preview
from nbtrain.data import pad_collate
from support import assert_equal, assert_same_run, at_step, data, make, plain_net, straight, weights
from support.pairs import ARGS, run_checks

RANK, NAMES = ARGS.rank, itertools.count()


def paired(**options):
    return make(args=ARGS, **{"run_name": f"run{next(NAMES)}", **options})


def of_both(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def saved_steps(trainer):
    return [event.step for event in trainer.history.events if event.kind == "save"]


def check_timed_saves_with_clocks_and_write_times_that_differ():
    real_save, waits = torch.save, itertools.cycle([0.0, 0.02] if RANK else [0.01, 0.0, 0.0])
    hooks = {"on_train_step_end": lambda _: time.sleep(next(waits)), "on_checkpoint": lambda _: dist.barrier()}
    for fewest, callbacks in (([0.12, 9][RANK], []), ([9, 0.0][RANK], [Checkpoint(every_seconds=[9, 0.12][RANK])])):
        with (
            mock.patch.multiple(saving, _FEWEST_SECONDS=fewest, _SHARE=0.5),
            mock.patch("nbtrain._folder.best.keeping._BEST_SECONDS", RANK * 9),
            mock.patch("torch.save", lambda *arguments: (time.sleep(0.02), real_save(*arguments))),
        ):
            trainer = paired(callbacks=[hooks, *callbacks])
            trainer._engine.snapshots.clock = time.perf_counter if RANK else lambda: 0.0
            trainer.fit(steps=60)
        ours, theirs = of_both(saved_steps(trainer))
        assert ours == theirs and len(ours) > 3, ours
        trainer.rewind(41)
        assert_same_run(trainer, straight(41, lambda **options: paired(**options)))


def check_a_disk_that_fails_on_rank_0_ends_the_call_on_both():
    trainer = paired(save_step=2)
    with (
        mock.patch("torch.save", side_effect=OSError(28, "No space")),
        pytest.raises(CheckpointError, match="No space"),
    ):
        trainer.fit(3)
    assert trainer.total_steps_done == 2 and trainer.fit().status == "finished"


def check_rank_0_alone_may_save_and_draw_a_preview_that_evaluates():
    scores = []
    trainer = paired(callbacks=Preview(lambda trainer: str(scores.append(trainer.eval()))))
    trainer.fit(1)
    if RANK == 0:
        trainer._display.link.send(Evaluate())  # a click that comes between two calls
        assert trainer.save().exists()
        for draw, _ in Previews(trainer._display.link).outdated(trainer._display.read(), True).values():
            draw()
    assert [trainer.eval()] == [pytest.approx(one) for one in of_both(scores)[0]]
    assert trainer.fit(1).status == "finished"


def check_an_evaluation_that_ends_on_one_rank_ends_on_both():
    def interrupt():
        signal.raise_signal(signal.SIGINT)

    for action, kind in ((lambda: 1 / 0, [NbtrainError, ZeroDivisionError][RANK]), (interrupt, TrainingInterrupted)):

        def step(model, batch, waiting=[action] * RANK):
            if waiting and not model.training:
                waiting.pop()()
            return functional.cross_entropy(model(batch[0]), batch[1])

        trainer = paired(valid=data(40, 1), recipe=step, loss=None)
        with pytest.raises(kind):
            trainer.fit(2)
        assert trainer.total_steps_done == 3 and trainer.fit().status == "finished"


def check_ranks_load_the_same_run_and_keep_unsaved_steps():
    trainer = paired(run_name="loaded")
    assert trainer.load(missing_ok=True) is None
    trainer.fit(1)
    trainer.step(2)
    assert len(set(of_both(trainer.load()))) == 1 and trainer.total_steps_done == 3
    trainer.switch(0)
    assert_same_run(trainer, straight(5, lambda **options: paired(**options)))


X, Y = data(37)
X[:, 3] = torch.arange(37) / 37  # so that a sample shows its row


class ByRank(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return ((X[row], Y[row]) for row in self.rows)


class WithState(ByRank):
    def __iter__(self):
        self.rows = [*self.rows[1:], self.rows[0]]
        return super().__iter__()

    def state_dict(self):
        return {"rows": list(self.rows)}

    def load_state_dict(self, state):
        self.rows = state["rows"]


class Empty(DistributedSampler):
    pass


class Backwards(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Noisy(Dataset):
    """The same rows on both ranks, with noise from a generator that the system has seeded."""

    def __init__(self):
        self.generator = np.random.default_rng()

    def __len__(self):
        return 37

    def __getitem__(self, row):
        return X[row] + torch.tensor([self.generator.normal() * 1e-2 * self.training, 0, 0, 0]).float(), Y[row]

    training = True


WHOLE = TensorDataset(X, Y)
SHARDED = {
    "an empty subclass": lambda: DataLoader(WHOLE, 4, sampler=Empty(WHOLE)),
    "a sampler of one's own": lambda: DataLoader(WHOLE, 4, sampler=Backwards(WHOLE)),
    "a stream": lambda: ByRank(range(RANK, 37, 2)),
    "an uneven stream": lambda: ByRank(range(5) if RANK == 0 else range(5, 37)),
    "a stream with a state": lambda: WithState(range(RANK, 37, 2)),
    "arrays": lambda: (X[RANK::2], Y[RANK::2]),
    "a subset": lambda: Subset(WHOLE, range(25) if RANK == 0 else range(25, 37)),
    "not at all": lambda: ByRank(range(37)),
}


def rows_trained_on(build):
    rows = []

    def step(model, batch):
        rows.extend((batch[0][:, 3] * 37).round().long().tolist() if model.training else ())
        return functional.cross_entropy(model(batch[0]), batch[1])

    trainer = build(model=plain_net, recipe=step, loss=None)
    trainer.run_epoch()
    return Counter(row for own in of_both(rows) for row in own)


def check_data_that_shards_itself_trains_and_evaluates_every_row():
    for name, form in SHARDED.items():

        def build(form=form, **options):
            return paired(**{"train": form(), "valid": form(), "batch_size": 4, "grad_accum_steps": 2, **options})

        counts = rows_trained_on(build)
        padding = name == "a sampler of one's own"  # it gives one row twice
        assert (sorted(counts), counts.total()) == (list(range(37)), 37 + padding), name
        trainer = build(model=plain_net, metrics=["accuracy", "f1"])
        trainer.fit(steps=7)
        with torch.no_grad():
            expected = functional.cross_entropy(trainer.model(X), Y).item()
        assert (trainer.eval()["loss"], trainer.eval(form())["loss"]) == pytest.approx((expected, expected)), name
        assert_equal(*of_both(weights(trainer)))
        resumed = build(model=plain_net, metrics=["accuracy", "f1"], run_name=trainer.config.run_name)
        resumed.load()
        trainer.step(6), resumed.step(6)
        assert_same_run(resumed, trainer)
        assert trainer.inspect(9).loss == pytest.approx(trainer.history["train/loss"][8])


def check_shares_of_their_own_make_the_steps_of_one_process():
    trainer = paired(model=plain_net, train=ByRank(range(RANK, 37, 2)), batch_size=4, optimizer="sgd", lr=0.1)
    model = plain_net()
    model.load_state_dict(weights(trainer))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in zip(X.split(8), Y.split(8), strict=True):
        optimizer.zero_grad()
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    trainer.run_epoch()
    torch.testing.assert_close(weights(trainer), weights(model))
    trainer.check()
    with pytest.raises(ConfigError, match="Each rank has its own share"):
        trainer.set(exclude=[1])
    with pytest.raises(DatasetError, match="Each rank has its own share"):
        paired(valid=ByRank(range(RANK, 37, 2))).worst()
    with pytest.raises(DatasetError, match="On one of the ranks, eval_data gave no batches"):
        paired(valid=ByRank(range(RANK)))


def check_shares_of_their_own_are_grouped_by_their_own_lengths_also_after_a_resume():
    def build():
        rows = [(torch.full([1 + row * (3 + 4 * RANK) % 11], row), row % 3) for row in range(24 + 8 * RANK)]
        options = {"collate_fn": pad_collate, "group_by_length": True, "batch_size": 4, "run_name": "grouped"}
        return make(lambda _: torch.nn.EmbeddingBag(32, 3), rows, None, args=ARGS, **options)

    trainer, resumed = build(), build()
    path = trainer.fit(steps=3).checkpoint
    trainer.fit(steps=12)
    resumed.load(path)
    resumed.fit(steps=12)
    assert_same_run(resumed, trainer)


def check_a_private_generator_does_not_pass_for_sharding():
    assert rows_trained_on(lambda **options: paired(train=Noisy(), **options)) == Counter(range(37))
    trainer = paired(callbacks=at_step(1, lambda trainer: RANK and trainer.set(exclude=[0], batch_size=5)))
    assert trainer.fit(2).status == "finished"


def check_a_function_sees_the_whole_set_in_order():
    def drift(outputs, targets):
        return (outputs[:, 0] * torch.arange(len(targets)) / 37 - targets).square().mean().sqrt()

    for valid, rows in (((X, Y), 37), ((X[:3], Y[:3]), 3)):  # the second leaves one rank without a batch
        trainer = paired(model=plain_net, valid=valid, metrics=[drift], evaluate=lambda _: {"rank": RANK})
        scores = trainer.fit(1).metrics
        assert scores["drift"] == pytest.approx(drift(trainer.model(X[:rows]), Y[:rows]).item()) and not scores["rank"]


def check_batches_that_are_none_on_one_rank_or_both():
    def step(model, batch):
        is_corrupt = round(batch[0][0, 3].item() * 37) in (4, 16, 20)
        return None if is_corrupt else functional.cross_entropy(model(batch[0]), batch[1])

    options = {"batch_size": 4, "shuffle": False, "optimizer": "sgd", "lr": 0.1, "recipe": step, "loss": None}
    batches = list(zip(X[:32].split(4), Y[:32].split(4), strict=True))
    trainer, model = paired(model=plain_net, train=batches, valid=batches, **options), plain_net()
    model.load_state_dict(weights(trainer))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in (slice(0, 4), slice(8, 16), slice(24, 32)):
        optimizer.zero_grad()
        functional.cross_entropy(model(X[rows]), Y[rows]).backward()
        optimizer.step()
    scores, sound = trainer.fit(1).metrics, [*range(4), *range(8, 16), *range(24, 32)]
    torch.testing.assert_close(weights(trainer), weights(model))
    assert scores["loss"] == pytest.approx(functional.cross_entropy(model(X[sound]), Y[sound]).item())


def check_a_run_without_data_draws_other_numbers_on_each_rank():
    drawn = []

    def step(model, _):
        drawn.append(torch.rand(2, 4))
        return model(drawn[-1]).square().mean()

    trainer = paired(model=plain_net, train=None, valid=None, recipe=step, loss=None, max_steps=3)
    assert trainer.fit().status == "finished" and trainer.total_steps_done == 3
    assert not torch.equal(*of_both(drawn[-1]))
    assert_equal(*of_both(weights(trainer)))


class Averaging(torch.nn.Linear):
    def __init__(self, config):
        super().__init__(4, 3)
        self.mean, self.calls, self.scale = torch.zeros(4), 0, 1.0

    def forward(self, x):
        self.mean, self.calls = 0.5 * self.mean + x.mean(0), self.calls + 1
        return super().forward(x - self.mean) * self.scale + self.calls / 9


def check_each_rank_keeps_its_own_attributes():
    def until(steps, **options):
        trainer = paired(model=Averaging, **options)
        trainer.step(2)
        trainer.model.scale = 0.5 + RANK
        trainer.step(steps - 2)
        return trainer

    trainer, resumed, expected = until(5, run_name="own"), paired(model=Averaging, run_name="own"), until(9)
    if RANK == 0:
        trainer.save()
    resumed.load(of_both(trainer.output_path)[0])
    resumed.step(4)
    assert_same_run(resumed, expected)
    expected.rewind(4)
    expected.step(5)
    assert_same_run(resumed, expected)
    assert not torch.equal(*of_both(resumed.model.mean))


run_checks(globals())
