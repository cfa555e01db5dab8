import pytest
import torch
from torch import nn

import nbtrain
from nbtrain import ConfigError
from nbtrain.callbacks import PauseAt
from support import assert_equal, assert_same_run, data, make, plain_net, straight


@pytest.mark.parametrize("loss", [nn.CrossEntropyLoss(), lambda outputs, y: nn.functional.cross_entropy(outputs, y)])
def test_worst_gives_the_samples_with_the_highest_loss(loss):
    x, y = data(13, 1)
    trainer = straight(3, loss=loss)
    outputs = trainer.predict(x)
    losses, indices = nn.functional.cross_entropy(outputs, y, reduction="none").topk(4)
    worst = trainer.worst(4)
    assert [sample.index for sample in worst] == indices.tolist()
    assert [sample.loss for sample in worst] == pytest.approx(losses.tolist(), rel=1e-5)
    torch.testing.assert_close(
        (worst[0].input, worst[0].output, worst[0].target), (x[indices[0]], outputs[indices[0]], y[indices[0]])
    )


def test_find_lr_suggests_a_rate_that_works_and_leaves_no_trace():
    trainer = make(plain_net, optimizer="sgd", scheduler="cosine", callbacks=[PauseAt(step=4)], batch_size=19)
    last = trainer.step(2)
    gradient = trainer.model[0].weight.grad.clone()
    result = trainer.find_lr(1e-4, 100)
    assert 0.03 < result.suggestion < 3
    assert result._repr_png_().startswith(b"\x89PNG")
    assert trainer.last is last and not trainer.history.events
    assert_equal(trainer.model[0].weight.grad, gradient)
    trainer.step(2)
    assert_same_run(trainer, straight(4, model=plain_net, optimizer="sgd", scheduler="cosine", batch_size=19))


def test_compare_overlays_trainers_branches_and_folders():
    first, second = make(), make(lr=0.1, run_name="<b>$x$")
    for trainer in (first, second):
        trainer.fit(2)
    first.rewind(5)
    comparison = nbtrain.compare(first, first.branches[0], second.output_path)
    assert [(row["steps"], row["lr"]) for row in comparison.table] == [(5, 0.01), (10, 0.01), (10, 0.1)]
    assert comparison.table[2]["best loss"] == second.best_loss
    assert list(comparison.table[0]) == ["run", "steps", "best loss", "lr"]
    assert "&lt;b&gt;$x$" in comparison._repr_html_()
    assert [len(ax.lines) for ax in comparison.plot().axes] == [3, 3]
    with pytest.raises(ConfigError, match="trainers, branches and paths"):
        nbtrain.compare(3)


def test_worst_counts_class_weights():
    x, y = data(13, 1)
    weight = torch.tensor([1.0, 1.0, 100.0])
    trainer = make(loss=nn.CrossEntropyLoss(weight))
    expected = nn.functional.cross_entropy(trainer.predict(x), y, weight, reduction="none").topk(3).values
    assert [sample.loss for sample in trainer.worst(3)] == pytest.approx(expected.tolist(), rel=1e-5)
