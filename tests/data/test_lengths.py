"""Batches of samples of similar length."""

import dataclasses
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from nbtrain.data import pad_collate
from support import assert_equal, assert_same_run, make, straight, weights

LENGTHS = torch.empty(403).log_normal_(2.5, 0.7, generator=torch.Generator().manual_seed(0)).ceil().long().tolist()
SAMPLES = [(torch.full([length], row + 1), row % 3) for row, length in enumerate(LENGTHS)]


def bag(config):
    return nn.EmbeddingBag(len(SAMPLES) + 1, 3, padding_idx=0)


def grouped(seen=None, **options):
    note = {"on_train_step_end": lambda trainer: seen.append((trainer.last.batch[0][:, 0] - 1).tolist())}
    defaults = {"train": SAMPLES, "valid": None, "collate_fn": pad_collate, "group_by_length": True}
    return make(bag, **{**defaults, "callbacks": () if seen is None else note, **options})


def flat(batches):
    return [row for rows in batches for row in rows]


def padded(batches):
    return sum(len(rows) * max(LENGTHS[row] for row in rows) for rows in batches) / sum(LENGTHS)


def test_each_epoch_has_every_sample_once_with_little_padding_in_a_new_order():
    grouped(seen := [], batch_size=4).fit(2)
    grouped(plain := [], batch_size=4, group_by_length=False).fit(1)
    first, second = seen[:101], seen[101:]
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(403))
    assert padded(first) < 1.1 < 1.7 < padded(plain)
    assert len({frozenset(rows) for rows in first} & {frozenset(rows) for rows in second}) < 10
    longest = [max(LENGTHS[row] for row in rows) for rows in first]
    assert 35 < sum(one < other for one, other in itertools.pairwise(longest)) < 65  # the batches are not sorted


def test_drop_last_leaves_out_other_samples_in_each_epoch():
    grouped(seen := [], drop_last=True).fit(3)
    assert len(seen) == 150 and len(set(flat(seen))) == 403


@pytest.mark.parametrize("edit", [{"batch_size": 5}, {"exclude": list(range(0, 403, 3))}, {"grad_accum_steps": 1}])
def test_an_edit_within_an_epoch_repeats_and_misses_nothing_and_is_resumed_and_rewound(edit):
    trainer = grouped(seen := [])
    trainer.step(20)
    trainer.set(**edit)
    trainer.step(3)
    path = trainer.save()
    trainer.run_epoch()
    rows, used, gone = flat(seen), set(flat(seen[:20])), set(edit.get("exclude", ()))
    assert sorted(rows) == sorted(used | (set(range(403)) - gone))
    del seen[:]
    trainer.run_epoch()
    assert padded(seen) < 1.2 * (1 - len(gone) / 403) + 0.05
    resumed = grouped()
    resumed.load(path)
    resumed.fit(2)
    assert_same_run(resumed, trainer)
    trainer.rewind(10)
    assert_same_run(trainer, straight(10, grouped))


@pytest.mark.parametrize("was_on", [False, True])
@pytest.mark.parametrize("resumes", [False, True])
def test_a_switch_within_an_epoch_takes_effect_with_the_next(was_on, resumes):
    trainer = grouped(seen := [], group_by_length=was_on)
    trainer.step(25)
    if resumes:
        path, trainer = trainer.save(), grouped(seen, group_by_length=not was_on)
        trainer.load(path)
    else:
        trainer.config.group_by_length = not was_on
    trainer.run_epoch(), trainer.run_epoch()
    assert sorted(flat(seen[:51])) == list(range(403))
    assert (padded(seen[:51]) < 1.3, padded(seen[51:]) < 1.3) == (was_on, not was_on)


@pytest.mark.parametrize("resumes", [False, True])
def test_data_that_is_mended_within_an_epoch_keeps_its_order_and_is_measured_for_the_next(resumes):
    mended = [(torch.full([LENGTHS[-1 - row]], row + 1), y) for row, (_, y) in enumerate(SAMPLES)]
    trainer = grouped(seen := [])
    trainer.step(25)
    if resumes:
        path, trainer = trainer.save(), grouped(seen, train=mended)
        trainer.load(path)
    else:
        trainer.set(train_data=mended)
    trainer.run_epoch(), trainer.run_epoch()
    assert sorted(flat(seen[:51])) == list(range(403))
    assert padded([[402 - row for row in rows] for rows in seen[51:]]) < 1.3


class Cropped(torch.utils.data.Dataset):
    def __init__(self, reads):
        self.generator, self.note = torch.Generator().manual_seed(0), reads.append

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, row):
        self.note(row)
        x, y = SAMPLES[row]
        return x[: torch.randint(1, len(x) + 1, (), generator=self.generator)], y

    def state_dict(self):
        return {"generator": self.generator.get_state()}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])


def test_lengths_that_depend_on_the_datas_state_are_measured_once_for_the_run():
    trainer, resumed = grouped(train=Cropped([])), grouped(train=Cropped(reads := []))
    trainer.step(25)
    resumed.load(trainer.save())
    del reads[:]
    for one in (trainer, resumed):
        one.set(batch_size=4, grad_accum_steps=2)
        one.step(2)
    assert len(reads) < 50
    trainer.run_epoch(), trainer.run_epoch(), resumed.run_epoch(), resumed.run_epoch()
    assert_same_run(resumed, trainer)


def test_halves_make_the_same_steps():
    whole, halves = grouped(optimizer="sgd"), grouped(optimizer="sgd")
    whole.fit(2), halves.step(7)
    halves.set(batch_size=4, grad_accum_steps=2)
    halves.fit(2)
    assert halves.history["train/loss"][:] == pytest.approx(whole.history["train/loss"][:], rel=1e-5)


class Growing(torch.utils.data.Dataset):
    count = 100

    def set_epoch(self, epoch):
        self.count = 100 * (epoch + 1)

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return SAMPLES[row]


def test_data_that_grows_with_each_epoch():
    trainer, resumed = grouped(seen := [], train=Growing()), grouped(train=Growing())
    path = trainer.fit(steps=20).checkpoint
    trainer.fit(2)
    assert sorted(flat(seen)) == sorted([*range(100), *range(200), *range(300)])
    resumed.load(path)
    resumed.fit(2)
    assert_same_run(resumed, trainer)


class Corrupt(list):
    def __getitem__(self, row):
        if row == 37:
            raise OSError("corrupt")
        return SAMPLES[row]


def test_a_row_that_cannot_be_read_can_be_excluded():
    trainer = grouped(seen := [], train=Corrupt(SAMPLES))
    with pytest.raises(OSError, match="corrupt"):
        trainer.fit(1)
    trainer.set(exclude=[37])
    trainer.fit()
    assert sorted(flat(seen)) == [row for row in range(403) if row != 37]


def test_a_skip_of_an_epochs_first_batch_is_replayed():
    trainer = grouped(save_checkpoints=False)
    trainer._engine.snapshots.clock = lambda: 0.0
    trainer.step(2)
    trainer.set(exclude=[1, 2, 3])
    trainer.run_epoch()
    with mock.patch.object(torch, "embedding_bag", side_effect=KeyError), pytest.raises(KeyError):
        trainer.step()
    trainer.skip_batch()
    trainer.step(3)
    step, then = trainer.total_steps_done, weights(trainer)
    trainer.step(2)
    with trainer.at(step) as model:
        assert_equal(weights(model), then)


@dataclasses.dataclass
class Example:
    text: str
    row: int


@pytest.mark.parametrize(
    "sample",
    [
        lambda length, row: {"text": "x" * length, "row": row},
        lambda length, row: {"text": "x" * length, "row": row, "labels": [0, 1, 0]},
        lambda length, row: {"text": (7,) * length, "row": row},
        lambda length, row: Example("x" * length, row),
    ],
)
def test_samples_of_other_forms_are_grouped(sample):
    def tokenize(samples):
        samples = [one if isinstance(one, dict) else vars(one) for one in samples]
        return pad_collate([(torch.full([len(one["text"])], one["row"] + 1), 0) for one in samples])

    grouped(seen := [], train=[sample(length, row) for row, length in enumerate(LENGTHS)], collate_fn=tokenize).fit(1)
    assert padded(seen) < 1.2


def test_a_sample_that_begins_and_ends_with_a_number_is_grouped_by_what_lies_between():
    train = [(row % 7, x, y) for row, (x, y) in enumerate(SAMPLES)]
    grouped(seen := [], train=train, collate_fn=lambda samples: pad_collate([one[1:] for one in samples])).fit(1)
    assert padded(seen) < 1.2


def test_a_replay_from_the_start_does_not_measure_again():
    trainer = grouped(train=Cropped(reads := []), save_checkpoints=False)
    trainer._engine.snapshots.clock = lambda: 0.0
    trainer.step(6)
    del reads[:]
    trainer.rewind(3)
    assert len(reads) == 3 * 8


class FinishedBatches(torch.utils.data.Dataset):
    def __len__(self):
        return len(SAMPLES)

    def __getitems__(self, rows):
        return pad_collate([SAMPLES[row] for row in rows])


def test_a_data_set_that_gives_finished_batches_is_grouped():
    grouped(seen := [], train=FinishedBatches(), collate_fn=lambda batch: batch).fit(1)
    assert padded(seen) < 1.2


def test_a_change_of_shuffle_within_an_epoch_is_named(capsys):
    trainer = make()
    trainer.run_epoch()
    trainer.config.shuffle = False
    trainer.step()
    assert "shuffle" not in capsys.readouterr().out
    trainer.config.shuffle = True
    trainer.step()
    assert "shuffle has changed within an epoch" in capsys.readouterr().out


@pytest.mark.parametrize("options", [{"shuffle": False}, {"train": DataLoader(SAMPLES, 8, collate_fn=pad_collate)}])
def test_it_says_when_it_is_not_used(options, capsys):
    grouped(**options)
    assert "group_by_length is not used" in capsys.readouterr().out
