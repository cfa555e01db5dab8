"""Files written by Mozilla TTS, Coqui Trainer and pythae, and the classic functions."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from nbtrain import CheckpointError, Trainer, TrainingArgs, io
from support import TESTS, assert_equal, data, make, names_in, plain_net, weights
from support.models import CoquiStyle

SAMPLES = TESTS / "samples/foreign"
EXPECTED = {
    name: facts for name, facts in json.loads((SAMPLES / "expected.json").read_text()).items() if ".pth" in name
}


def weight_sum(model):
    return sum(value.double().sum().item() for value in model.state_dict().values())


def sample_trainer(name, **options):
    model = CoquiStyle(optimizers=2 if "two" in name else 1)
    return Trainer(model, data(), data(13, 1), display="none", **options)


@pytest.mark.parametrize("name", EXPECTED)
def test_every_dialect_loads_restores_and_resumes(name, capsys):
    facts, path = EXPECTED[name], SAMPLES / name
    model, state = io.load_checkpoint(CoquiStyle(), path)
    assert (weight_sum(model), state["step"]) == (pytest.approx(facts["weight_sum"]), facts["step"])

    restored = sample_trainer(name)
    restored.restore_model(path)
    assert (weight_sum(restored.model), restored.total_steps_done) == (pytest.approx(facts["weight_sum"]), 0)

    trainer = sample_trainer(name)
    trainer.load(path)
    assert "position inside the epoch is unknown" in capsys.readouterr().out
    assert (trainer.total_steps_done, trainer.epochs_done) == (facts["step"], facts["epoch"])
    optimizers = trainer.optimizer if "two" in name else [trainer.optimizer]
    assert [optimizer.param_groups[0]["lr"] for optimizer in optimizers] == pytest.approx(facts["lr"])
    trainer.step()
    assert {int(state["step"]) for o in optimizers for state in o.state.values()} == {facts["updates_done"] + 1}
    assert not {"TTS", "mozilla_voice_tts", "trainer"} & set(sys.modules)


@pytest.mark.parametrize("name", sorted({name.split("/")[0] for name in EXPECTED}))
def test_a_foreign_folder_is_continued_in_place_and_keeps_its_files(name):
    folder = Path(shutil.copytree(SAMPLES / name, "old"))
    before = names_in(folder)
    trainer = sample_trainer(name, args=TrainingArgs(continue_path="old"))
    best = next(facts["loss"] for key, facts in EXPECTED.items() if key.startswith(f"{name}/best_model"))
    best = best["eval_loss"] if isinstance(best, dict) else best
    assert (trainer.total_steps_done, trainer.best_loss) == (15, pytest.approx(best))
    suffix = ".pth" if "trainer" in name else ".pth.tar"
    assert trainer.fit(steps=1).checkpoint == folder.absolute() / f"checkpoint_16{suffix}"
    assert set(names_in(folder)) == {*before, f"checkpoint_16{suffix}"}
    assert sample_trainer(name, args=TrainingArgs(continue_path="old")).total_steps_done == 16


def test_pythaes_folder_loads():
    folder = SAMPLES / "pythae_vae/checkpoint_epoch_2"
    state, model = torch.load(folder / "model.pt")["model_state_dict"], nn.Module()
    for name, value in state.items():
        owner = model
        *path, leaf = name.split(".")
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(torch.zeros_like(value)))
    trainer = Trainer(model)
    trainer.load(folder)
    assert_equal(weights(trainer), dict(state))
    assert (trainer.epochs_done, len(trainer.optimizer.state)) == (2, len(state))


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_a_bare_state_dict_with_any_prefix(prefix):
    source = weights(plain_net())
    torch.save({prefix + name: value for name, value in source.items()}, "bare.pt")
    trainer = make(plain_net)
    trainer.load("bare.pt")
    assert_equal(weights(trainer), source)


class Tacotron(nn.Module):
    def __init__(self, r):
        super().__init__()
        self.decoder = nn.Linear(2, 2)
        self.decoder.r = r
        self.decoder.set_r = lambda r: setattr(self.decoder, "r", r)


def test_the_classic_functions():
    model, scaler = Tacotron(7), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = torch.optim.Adam(model.parameters())
    io.save_model(nn.DataParallel(model), None, 3, 1, 2, "model.pth.tar", scaler.state_dict(), characters="abc")
    amp = torch.amp.GradScaler("cpu")
    loaded, state = io.load_checkpoint(Tacotron(7), "model.pth.tar", amp=amp, eval=True)
    assert (loaded.decoder.r, loaded.training, amp.get_scale()) == (2, False, 8)
    assert set(state) == {"model", "optimizer", "step", "epoch", "date", "r", "amp", "characters"}
    assert (list(state["model"]), state["optimizer"]) == (["decoder.weight", "decoder.bias"], None)

    io.save_checkpoint(model, optimizer, 5, 1, 2, "out")
    assert io.save_best_model(0.9, 0.5, model, optimizer, 5, 1, 2, "out") == 0.5
    assert io.save_best_model(float("nan"), 0.5, model, optimizer, 5, 1, 2, "out") == 0.5
    assert names_in("out") == ["checkpoint_5.pth.tar"]
    assert io.save_best_model(0.4, 0.5, model, optimizer, 5, 1, 2, "out") == 0.4
    assert torch.load("out/best_model.pth.tar", weights_only=True)["model_loss"] == 0.4
    with pytest.raises(CheckpointError, match="Not in the model: decoder.weight"):
        io.load_checkpoint(plain_net(), "model.pth.tar")
