"""Time and memory with DistilBERT and with LoRA on distilgpt2, beside a plain loop and Hugging Face's Trainer.

Each fit has a process of its own, so that its memory can be told. Linux only.
"""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch.utils.data import DataLoader, StackDataset

from benchmarks.limits import timed
from benchmarks.timing import scratch_folder
from nbtrain import Trainer
from nbtrain._store.snapshots import Snapshots

ROUNDS = 2
EPOCHS, STEPS, BATCH, LENGTH, LR = 2, 30, 8, 32, 5e-5  # STEPS in an epoch


def task(name: str) -> tuple[Any, Any, Any]:
    """The model, and random tokens to train and evaluate on: what they say does not change what a step costs."""
    torch.manual_seed(0)
    tokens = torch.randint(1000, 2000, ((STEPS + 4) * BATCH, LENGTH))
    if name == "DistilBERT":
        model = transformers.AutoModelForSequenceClassification.from_pretrained("distilbert/distilbert-base-uncased")
        labels = tokens[:, 0] % 2
    else:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), adapter)
        labels = tokens
    train, valid = (
        StackDataset(input_ids=tokens[rows], labels=labels[rows]) for rows in (slice(4 * BATCH, None), slice(4 * BATCH))
    )
    return model, train, valid


def with_nbtrain(model: Any, train: Any, valid: Any, saves: int) -> dict[str, float]:
    written: list[float] = []
    spent: list[float] = []
    with (
        mock.patch.object(torch, "save", timed(torch.save, written)),
        mock.patch.object(Snapshots, "consider", timed(Snapshots.consider, spent)),
    ):
        began = time.perf_counter()
        trainer = Trainer(model, train, valid, optimizer="adamw", lr=LR, batch_size=BATCH, display="none", device="cpu")
        checkpoint = trainer.fit(EPOCHS).checkpoint
        seconds = time.perf_counter() - began
    figures = {"seconds": seconds, "saves": len(written), "snapshots": sum(spent) / seconds}
    trainer.rewind(3)
    trainer.load(trainer.save())
    trainer.step()
    trainer.config.save_frozen = False
    return {**figures, "small": trainer.save().stat().st_size, "whole": trainer.load(checkpoint).stat().st_size}


def by_hand(model: Any, train: Any, valid: Any, saves: int) -> dict[str, float]:
    began = time.perf_counter()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LR, fused=True)
    for _ in range(EPOCHS):
        model.train()
        for batch in DataLoader(train, BATCH, shuffle=True):
            optimizer.zero_grad()
            loss = model(**batch).loss
            loss.backward()
            optimizer.step()
            loss.item()
        model.eval()
        with torch.no_grad():
            for batch in DataLoader(valid, BATCH):
                model(**batch).loss.item()
    for number in range(saves):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, f"plain_{number}.pth")
    return {"seconds": time.perf_counter() - began}


def with_hugging_face(model: Any, train: Any, valid: Any, saves: int) -> dict[str, float]:
    began = time.perf_counter()
    sizes = {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": BATCH, "num_train_epochs": EPOCHS}
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    arguments = transformers.TrainingArguments(
        "theirs", learning_rate=LR, report_to=[], use_cpu=True, disable_tqdm=True, **sizes, **each_epoch
    )
    transformers.Trainer(model, arguments, train_dataset=train, eval_dataset=valid).train()
    return {"seconds": time.perf_counter() - began}


WAYS = {"nbtrain": with_nbtrain, "a plain loop": by_hand, "Hugging Face's Trainer": with_hugging_face}


def measure(name: str, way: str, saves: int) -> None:
    """In a process of its own."""
    peak = [0]

    def watch() -> None:
        while True:
            status = Path("/proc/self/status").read_text()
            peak[0] = max(peak[0], int(re.findall(r"RssAnon:\s*(\d+)", status)[0]) * 1024)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    model, train, valid = task(name)
    for parameter in model.parameters():  # from_pretrained may leave them mapped from its file
        parameter.data = parameter.data.clone()
    with scratch_folder():
        print(json.dumps({**WAYS[way](model, train, valid, saves), "peak": peak[0]}))


def main() -> None:
    for name in ("DistilBERT", "LoRA"):
        results: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
        for number in range(ROUNDS):
            for way in list(WAYS)[:: -1 if number % 2 else 1]:  # so that a machine which slows down is fair to all
                saves = results["nbtrain"][0]["saves"] if results["nbtrain"] else 0
                command = [sys.executable, "-m", __spec__.name, name, way, str(saves)]
                printed = subprocess.check_output(command, stderr=subprocess.DEVNULL)
                results[way].append(json.loads(printed.splitlines()[-1]))
        means = {way: {key: fmean(one[key] for one in runs) for key in runs[0]} for way, runs in results.items()}
        plain, ours = means["a plain loop"], means["nbtrain"]
        print(f"\n{name}: the plain loop takes {plain['seconds']:.0f} s and {plain['peak'] / 1e6:,.0f} MB")
        for way, result in means.items():
            slowness, memory = (result[key] / plain[key] for key in ("seconds", "peak"))
            each = ", ".join(f"{one['seconds']:.1f} s" for one in results[way])
            print(f"  {way:30} time {slowness:.2f} ({each}), memory {memory:.2f}")
        print(f"  {ours['saves']:.0f} saves; snapshots take {ours['snapshots']:.1%} of the time")
        whole, small = ours["whole"] / 1e6, ours["small"] / 1e6
        print(f"  a checkpoint has {whole:,.1f} MB; with save_frozen=False, {small:,.1f} MB", flush=True)


if __name__ == "__main__":
    measure(sys.argv[1], sys.argv[2], int(sys.argv[3])) if sys.argv[1:] else main()
