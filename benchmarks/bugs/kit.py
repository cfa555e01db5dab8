"""Small models and data that the cases are made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from nbtrain import Finding, NonFiniteError, Trainer, datasets

TRAIN, VALID = datasets.digits()
IMAGES, VALID_IMAGES = ((x.view(-1, 1, 8, 8), y) for x, y in (TRAIN, VALID))
ROWS, VALID_ROWS = ((x.view(-1, 8, 8), y) for x, y in (TRAIN, VALID))  # each picture as a sequence of its rows
TOKENS, VALID_TOKENS = (((x * 16).round().long()[:, 16:40], y) for x, y in (TRAIN, VALID))


@dataclass
class Bug:
    """`find` gives the findings of the call that a user would make."""

    kind: str
    find: Callable[[], list[Finding]]
    where: str | None  # the start of the first name
    rows: list[int] | None

    def verdict(self) -> str:
        """'' if the right kind and place are named."""
        torch.manual_seed(0)
        findings = self.find()
        for finding in (finding for finding in findings if finding.kind == self.kind):
            is_there = self.where is None or any(name.startswith(self.where) for name in finding.where[:1])
            if is_there and self.rows in (None, sorted(finding.indices)):
                return ""
        return f"expected {self.kind} at {self.where or self.rows}; got {[(f, f.where) for f in findings]}"


def planting(bugs: dict[str, Bug]) -> Callable[..., Any]:
    """A decorator that adds to `bugs`. Its function returns findings, or a trainer to be checked."""

    def bug(kind: str, where: str | None = None, rows: list[int] | None = None) -> Callable[..., Any]:
        def add(function: Callable[[], Any]) -> Any:
            def find() -> list[Finding]:
                return made.check() if isinstance(made := function(), Trainer) else made

            bugs[function.__name__] = Bug(kind, find, where, rows)
            return function

        return add

    return bug


def false_alarms(build: Callable[[], Trainer], steps: int = 150) -> list[Finding]:
    """Of a sound set-up: `check` before and after training, and `inspect` of five steps."""
    torch.manual_seed(0)
    trainer = build()
    found = list(trainer.check())
    trainer.step(steps)
    found += trainer.check()
    return found + [one for n in {1, 2, steps // 3, steps - 1, steps} for one in trainer.inspect(n).findings]


def trainer_of(model: Any, train: Any = TRAIN, valid: Any = VALID, **options: Any) -> Trainer:
    usual = {"loss": nn.CrossEntropyLoss(), "training_seed": 0, "display": "none"}
    usual |= {} if isinstance(options.get("optimizer"), torch.optim.Optimizer) else {"lr": 3e-3}
    return Trainer(model, train, valid, **{**usual, "save_checkpoints": False, **options})


def failure_of(trainer: Trainer, epochs: int = 5) -> list[Finding]:
    try:
        trainer.fit(epochs)
    except NonFiniteError:
        return trainer.inspect().findings
    return []


def spike_of(trainer: Trainer, epochs: int = 2) -> list[Finding]:
    """At the highest loss of the last epoch."""
    trainer.fit(epochs)
    losses = torch.tensor(trainer.history["train/loss"][:])
    losses[: len(losses) - len(losses) // epochs] = -1
    return trainer.inspect(int(losses.argmax()) + 1).findings


class Net(nn.Module):
    """Named layers, and a forward pass that is a function of the model and its input."""

    def __init__(self, run: Callable[..., Any], **layers: Any) -> None:
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x: Any) -> Any:
        return self.run(self, x)


def op(function: Callable[[Any], Any]) -> Net:
    return Net(lambda _, x: function(x))


def mlp(*middle: nn.Module, last: tuple[nn.Module, ...] = (), outputs: int = 10) -> nn.Sequential:
    return nn.Sequential(nn.Linear(64, 64), *(middle or [nn.ReLU()]), nn.Linear(64, outputs), *last)


def cnn(*middle: nn.Module) -> nn.Sequential:
    first = [nn.Conv2d(1, 16, 3, padding=1), *(middle or [nn.BatchNorm2d(16), nn.ReLU()])]
    return nn.Sequential(*first, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10))


def rnn(run: Any = None, **options: Any) -> Net:
    return Net(
        run or (lambda m, x: m.head(m.lstm(x)[0][:, -1])), lstm=nn.LSTM(8, 32, **options), head=nn.Linear(32, 10)
    )


def transformer(run: Any = None, **options: Any) -> Net:
    return Net(
        run or (lambda m, x: m.head(m.block(m.embed(x) + m.places).mean(1))),
        embed=nn.Embedding(17, 32),
        places=nn.Parameter(torch.randn(24, 32)),
        block=nn.TransformerEncoderLayer(32, 4, 64, **options),
        head=nn.Linear(32, 10),
    )


def regression(rows: int = 640, seed: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(rows, 64, generator=torch.Generator().manual_seed(seed))
    return x, x[:, :4].sum(1, keepdim=True) + 0.1 * x[:, 4:5] ** 2
