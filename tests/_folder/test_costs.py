"""What is not used is not read, checked or written again."""

import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from nbtrain import compare
from nbtrain._folder import long_history
from nbtrain._objects.tracking import Tracked
from nbtrain.data import _arrays
from support import assert_same_run, make, plain_net


def opened_by(action):
    with mock.patch("torch.load", side_effect=torch.load) as spy:
        action()
    return [Path(call.args[0]) for call in spy.call_args_list]


def test_a_bare_load_opens_only_the_run_that_it_takes():
    runs = [make(lr=rate) for rate in (0.1, 0.01, 0.2)] + [make(plain_net), make(hparams={"fold": 1})]
    for trainer in runs:
        trainer.fit(1)
    assert {path.parent for path in opened_by(make().load)} == {runs[1].output_path}


def test_a_run_whose_card_is_whole_and_whose_file_is_not_is_not_taken_for_sound():
    trainer = make()
    trainer.fit(steps=2), trainer.save(), trainer.fit(steps=2)
    path = trainer.output_path / "checkpoint_4.pth.tar"
    path.write_bytes(path.read_bytes().replace(b"PK\x01\x02", b"\0\0\0\0"))
    with pytest.warns(UserWarning, match="damaged"):
        assert make().load().name == "checkpoint_2.pth.tar"


def test_a_branch_is_read_when_it_is_asked_for():
    trainer = make()
    for number in range(4):
        trainer.set(lr=0.01 / (number + 1))
        trainer.step(3)
        trainer.rewind(-2)
    loaded = make()
    assert {path.parent for path in opened_by(loaded.load)} == {trainer.output_path}
    assert not opened_by(lambda: repr(loaded.branches)) and repr(loaded.branches) == repr(trainer.branches)
    assert len(opened_by(lambda: loaded.branches[1].history)) == 1
    assert loaded.branches[1].history["train/loss"] == trainer.branches[1].history["train/loss"]
    assert compare(*loaded.branches).table == compare(*trainer.branches).table


def test_excluding_rows_neither_checks_the_data_nor_draws_its_order_again():
    trainer = make()
    trainer.step(2)
    with mock.patch.object(_arrays, "_check_finite") as check, mock.patch("torch.randperm") as draw:
        trainer.set(exclude=[3, 30])
        trainer.step()
    assert not (check.called or draw.called)


def logging(**options):
    def log(trainer):
        for number in range(20):
            trainer.log(f"series {number}", trainer.last.loss + number)

    return make(plain_net, callbacks={"on_train_step_end": log}, batch_size=2, **options)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(long_history, "VALUES", 1000)


def values_in(path):
    contents = torch.load(path, weights_only=True)
    series = contents["series"] if "series" in contents else contents["nbtrain"]["history"]["series"]
    return sum(len(values) for _, values in series.values())


def test_automatic_checkpoints_share_the_older_part_of_a_long_history(small_blocks):
    trainer = logging(save_step=20, valid=None)
    trainer.fit(steps=330)
    folder, total = trainer.output_path, sum(map(len, trainer.history.values()))
    blocks = sorted(folder.glob("nbtrain-history/*"))
    assert len(blocks) == 5 and sum(map(values_in, [*blocks, folder / "checkpoint_330.pth.tar"])) == total
    loaded = logging(save_step=20, valid=None)
    loaded.load()
    assert_same_run(loaded, trainer)
    loaded.rewind(200)
    trainer.rewind(200)
    assert_same_run(loaded, trainer)
    assert sorted(folder.glob("nbtrain-history/*")) == blocks
    loaded.load(folder)
    assert len(loaded.branches[0].history["series 7"]) == 330
    assert values_in(loaded.save()) == sum(map(len, loaded.history.values()))


def test_discarding_a_branch_frees_its_blocks(small_blocks):
    trainer = logging()
    trainer.fit(steps=200)
    trainer.rewind(70)
    trainer.discard(0)
    assert len(list(trainer.output_path.glob("nbtrain-history/*"))) == 1
    loaded = logging()
    loaded.load()
    assert_same_run(loaded, trainer)


def test_an_automatic_checkpoint_that_is_taken_away_resumes_and_says_what_it_lacks(small_blocks, capsys):
    trainer, loaded = logging(), logging(run_name="copy")
    loaded.load(shutil.copy(trainer.fit(steps=128).checkpoint, "copy.pth.tar"))
    assert "lacks older values of the other series" in capsys.readouterr().out
    trainer.step(3), loaded.step(3)
    for key in ("train/loss", "eval/loss", "epoch/loss"):
        assert loaded.history[key] == trainer.history[key]
    assert loaded.history["series 1"][:] == trainer.history["series 1"][127:]


def test_single_steps_do_not_list_attributes_that_have_not_changed():
    trainer = make()
    trainer.step(), trainer.step()
    with mock.patch.object(Tracked, "see_again", autospec=True, side_effect=Tracked.see_again) as listing:
        trainer.step(), trainer.step()
        assert not listing.called
        trainer.model.scale = 2.0
        trainer.step()
    assert [call.args[0].holder for call in listing.call_args_list] == [trainer.model]
