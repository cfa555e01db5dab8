"""Whole fits of transformers, beside a plain loop and Hugging Face's Trainer.

.side/pretrained/bin/python -m benchmarks.fine_tuning [DistilBERT] [LoRA] [lengths]
"""

import functools
import sys
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import datasets
import peft
import torch
import transformers
from torch.utils.data import DataLoader, StackDataset

from benchmarks.limits import timed
from benchmarks.timing import scratch_folder
from benchmarks.turns import Figures, Turns, in_turns, watch_memory
from nbtrain import Trainer
from nbtrain._state.snapshots import Snapshots

EPOCHS, LR = 2, 5e-5
OURS, PLAIN, THEIRS = "nbtrain", "a plain loop", "Hugging Face's Trainer"


class Task(NamedTuple):
    """The tokens are random: what they say does not change what a step costs."""

    model: Any
    train: Any
    valid: Any
    batch_size: int
    pad: Any = None  # for the others; nbtrain pads by itself


def of_one_length(model: Any, labels: Callable[[torch.Tensor], torch.Tensor]) -> Task:
    train, valid = (torch.randint(1000, 2000, (batches * 8, 32)) for batches in (30, 4))
    for parameter in model.parameters():  # from_pretrained may leave them mapped from its file
        parameter.data = parameter.data.clone()
    return Task(model, *(StackDataset(input_ids=part, labels=labels(part)) for part in (train, valid)), batch_size=8)


def distilbert() -> Task:
    model = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
    return of_one_length(model, lambda tokens: tokens[:, 0] % 2)


def lora() -> Task:
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    return of_one_length(model, lambda tokens: tokens)


def lengths() -> Task:
    """4.4 million parameters. The lengths are log-normal, as those of reviews and posts are: the median is 30."""

    def texts(count: int) -> Any:
        sizes = torch.empty(count).log_normal_(3.4, 0.6).clamp(4, 256).long().tolist()
        rows = [torch.randint(1000, 2000, [size]).tolist() for size in sizes]
        columns = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        return datasets.Dataset.from_dict({**columns, "labels": [row[0] % 2 for row in rows]})

    config = transformers.BertConfig(hidden_size=128, num_hidden_layers=2, num_attention_heads=2, intermediate_size=512)
    pad = transformers.DataCollatorWithPadding(
        transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    )
    return Task(transformers.BertForSequenceClassification(config), texts(2000), texts(500), 16, pad)


def with_nbtrain(task: Task, turns: Turns, **settings: Any) -> Figures:
    written: list[float] = []
    spent: list[float] = []
    settings |= {"optimizer": "adamw", "lr": LR, "batch_size": task.batch_size, "display": "none", "device": "cpu"}
    with (
        mock.patch.object(torch, "save", timed(torch.save, written)),
        mock.patch.object(Snapshots, "consider", timed(Snapshots.consider, spent)),
    ):
        began = time.perf_counter()
        trainer = Trainer(task.model, task.train, task.valid, **settings)
        checkpoint = trainer.fit(EPOCHS).checkpoint
        seconds = time.perf_counter() - began
    assert checkpoint is not None
    shares = {"writing": sum(written) / seconds, "snapshots": sum(spent) / seconds}
    figures = {"seconds": seconds, "files": len(written), "bytes": checkpoint.stat().st_size, **shares}
    trainer.rewind(3)  # these calls count for the peak of memory
    trainer.load(trainer.save())
    trainer.step()
    return figures


def by_hand(task: Task, turns: Turns) -> Figures:
    began, model = time.perf_counter(), task.model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, fused=True)
    for _ in range(EPOCHS):
        model.train()
        for batch in DataLoader(task.train, task.batch_size, shuffle=True, collate_fn=task.pad):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            loss.item()
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(task.valid, task.batch_size, collate_fn=task.pad):
                model(**batch).loss.item()
    without_files = time.perf_counter() - began
    while OURS not in turns.finished:
        turns.wait()
    for number in range(int(turns.finished[OURS]["files"])):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"plain_{number}.pth")
    seconds = time.perf_counter() - began
    return {"seconds": seconds, "writing": 1 - without_files / seconds}


def with_hugging_face(task: Task, turns: Turns, **settings: Any) -> Figures:
    began = time.perf_counter()
    settings |= dict.fromkeys(("per_device_train_batch_size", "per_device_eval_batch_size"), task.batch_size)
    settings |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, "eval_strategy": "epoch"}
    arguments = transformers.TrainingArguments("theirs", learning_rate=LR, num_train_epochs=EPOCHS, **settings)
    transformers.Trainer(task.model, arguments, task.pad, train_dataset=task.train, eval_dataset=task.valid).train()
    return {"seconds": time.perf_counter() - began}


class Case(NamedTuple):
    task: Callable[[], Task]
    rounds: int
    ways: dict[str, Callable[[Task, Turns], Figures]]  # the first is what the others are measured by


SAVING_EPOCHS: dict[str, Any] = {
    PLAIN: by_hand,
    OURS: with_nbtrain,
    THEIRS: functools.partial(with_hugging_face, save_strategy="epoch"),
}
ONLY_ADAPTER = {f"{OURS}, save_frozen=False": functools.partial(with_nbtrain, save_frozen=False)}
GROUPED = {
    f"{THEIRS}, grouped by length": functools.partial(with_hugging_face, train_sampling_strategy="group_by_length"),
    f"{OURS}, group_by_length=True": functools.partial(with_nbtrain, group_by_length=True),
}
CASES = {
    "DistilBERT": Case(distilbert, 2, SAVING_EPOCHS),
    "LoRA": Case(lora, 2, SAVING_EPOCHS | ONLY_ADAPTER),
    "lengths": Case(lengths, 3, {THEIRS: with_hugging_face, PLAIN: by_hand, OURS: with_nbtrain, **GROUPED}),
}


def measure(name: str, way: str, seed: int) -> None:
    """In a process of its own."""
    peaks = watch_memory()
    torch.manual_seed(seed)
    task, turns = CASES[name].task(), Turns()
    embed = torch.nn.functional.embedding

    def embed_in_turn(*arguments: Any) -> torch.Tensor:
        """A hook would keep nbtrain from evaluating in order of length."""
        turns.offer()
        return embed(*arguments)

    turns.wait()
    with scratch_folder(), mock.patch.object(torch.nn.functional, "embedding", embed_in_turn):
        turns.finish({**CASES[name].ways[way](task, turns), "peak": peaks()["own"]})


def compare(name: str) -> None:
    ways, job = list(CASES[name].ways), ["-m", __spec__.name, "--job", name]
    rounds = [in_turns({way: [*job, way, str(seed)] for way in ways}) for seed in range(CASES[name].rounds)]
    means = {way: {key: fmean(one[way][key] for one in rounds) for key in rounds[0][way]} for way in ways}
    base = means[ways[0]]
    print(f"\n{name}: the first takes {base['seconds']:.0f} s and {base['peak'] / 1e6:,.0f} MB")
    for way, mean in means.items():
        each = [one[way]["seconds"] / one[ways[0]]["seconds"] for one in rounds]
        line = f"  {way:44} time {fmean(each):.2f} ({min(each):.2f} to {max(each):.2f})"
        line += f", memory {mean['peak'] / base['peak']:.2f}"
        line += "".join(f", {share} {mean[share]:.1%}" for share in ("writing", "snapshots") if share in mean)
        print(line + (f", {mean['files']:.0f} files, {mean['bytes'] / 1e6:,.1f} MB" if "files" in mean else ""))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        measure(sys.argv[2], sys.argv[3], int(sys.argv[4]))
    else:
        for one_name in sys.argv[1:] or CASES:
            compare(one_name)
