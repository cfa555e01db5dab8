import pytest
import torch

from nbtrain._step import shortcuts
from support import assert_same_run, make, straight


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_on_an_untested_version_torch_makes_the_same_step_itself(optimizer, monkeypatch):
    calls, backward = [], torch.Tensor.backward
    monkeypatch.setattr(torch.Tensor, "backward", lambda *args, **kwargs: calls.append(backward(*args, **kwargs)))
    direct = straight(4, optimizer=optimizer)
    assert len(calls) == (0 if shortcuts._is_tested else 4)
    calls.clear()
    monkeypatch.setattr(shortcuts, "_is_tested", False)
    assert_same_run(straight(4, optimizer=optimizer), direct)
    assert len(calls) == 4


def test_the_profiler_sees_the_optimizer():
    trainer = make()
    trainer.step(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        trainer.step(3)
    assert [row.count for row in profile.key_averages() if row.key == "Optimizer.step#Adam.step"] == [3]
