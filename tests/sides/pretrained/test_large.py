"""Samples in order of length, and a sharded model, with Hugging Face's models."""

import copy
import json
import socket
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from nbtrain import Recipe, Trainer
from support import run_python

LENGTHS = [3, 17, 5, 9, 30, 4, 12, 6, 21, 3, 8]
SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def table(labels):
    rows = [[(7 * row + place) % 49 + 1 for place in range(length)] for row, length in enumerate(LENGTHS)]
    masks = [[1] * length for length in LENGTHS]
    return datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": masks, **labels(rows)})


HEADS = {
    transformers.BertForSequenceClassification: lambda rows: {"labels": [row[0] % 2 for row in rows]},
    transformers.BertForTokenClassification: lambda rows: {"labels": [[token % 2 for token in row] for row in rows]},
    transformers.LlamaForCausalLM: lambda rows: {"labels": rows},
}


def built(head, data, **options):
    torch.manual_seed(0)
    model, widths = head(head.config_class(**SIZES, initializer_range=0.5)), []
    layer = model.get_input_embeddings()

    class Noting(type(layer)):  # a hook would keep the samples in their order
        def forward(self, tokens):
            widths.append(tokens.shape[1])
            return super().forward(tokens)

    layer.__class__ = Noting
    return Trainer(model, data, data, batch_size=4, display="none", save_checkpoints=False, **options), widths


@pytest.mark.parametrize("head", HEADS, ids=lambda head: head.__name__)
def test_evaluation_and_predict_go_by_length_and_give_each_samples_own_result_in_the_users_order(head):
    data = table(HEADS[head])
    trainer, widths = built(head, data, metrics=["accuracy"])
    scores, logits = trainer.eval(), trainer.predict(data)["logits"]
    assert widths[:6] == [30, 9, 4, *([30, 9, 4] if torch.is_tensor(logits) else [17, 30, 21])]
    assert torch.is_tensor(logits) == (head is transformers.BertForSequenceClassification)
    model, losses, counts = copy.deepcopy(trainer.model).eval(), [], []
    for row, sample in enumerate(data):
        with torch.no_grad():
            alone = model(**{name: torch.tensor([value]) for name, value in sample.items()})
        torch.testing.assert_close(logits[row][: len(alone.logits[0])], alone.logits[0], rtol=1e-4, atol=1e-4)
        counts.append(1 if alone.logits.dim() == 2 else LENGTHS[row] - (head is transformers.LlamaForCausalLM))
        losses.append(alone.loss.item() * counts[-1])
    assert scores["loss"] == pytest.approx(sum(losses) / sum(counts), rel=1e-5)
    assert [sample.index for sample in trainer.worst(1)] == [max(range(11), key=lambda n: losses[n] / counts[n])]


def test_the_order_stays_where_a_result_could_depend_on_it():
    head = transformers.BertForSequenceClassification
    spans = table(lambda rows: {"start_positions": [0] * 11, "end_positions": [1] * 11})
    for (trainer, widths), expected in [
        (built(head, table(HEADS[head]), metrics={"eval/first": lambda outputs, _: outputs[0, 0]}), [17, 30, 21]),
        (built(head, table(HEADS[head]), eval_batches=2), [17, 30]),
        (built(transformers.ConvBertForSequenceClassification, table(HEADS[head])), [17, 30, 21]),
        (built(transformers.BertForQuestionAnswering, spans), [17, 30, 21]),
    ]:
        trainer.eval()
        assert widths == expected


def test_the_users_own_steps_and_hooks_see_the_samples_in_the_users_order():
    head, lengths = transformers.BertForSequenceClassification, []
    data = table(HEADS[head])

    class ByLayer(Recipe):
        def predict_step(self, batch):
            return batch["attention_mask"].sum(1).expand(2, -1)  # the samples lie on the second axis

    class Collecting(Recipe):
        def eval_step(self, batch, criterion, optimizer_idx=None):
            lengths.extend(batch["attention_mask"].sum(1).tolist())
            return super().eval_step(batch, criterion)

    assert built(head, data, recipe=ByLayer)[0].predict(data).tolist() == [LENGTHS, LENGTHS]
    built(head, data, recipe=Collecting)[0].eval()
    assert lengths == LENGTHS
    trainer, widths = built(head, data)
    features = []
    hook = trainer.model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    logits = trainer.predict(data)["logits"]
    hook.remove()
    torch.testing.assert_close(trainer.model.classifier(torch.cat(features)[: len(data)]), logits)
    del widths[:]
    trainer.eval()
    assert widths == [30, 9, 4]


def test_a_table_is_grouped_by_length():
    head = transformers.BertForSequenceClassification
    trainer, widths = built(head, table(HEADS[head]).shuffle(0).select(range(8)), group_by_length=True, run_eval=False)
    trainer.fit(1)
    lengths = sorted(map(len, table(HEADS[head]).shuffle(0).select(range(8))["input_ids"]))
    assert sorted(widths) == [lengths[3], lengths[7]]


LORA = """
import json, os, datasets, peft, torch, transformers
from torch.distributed.fsdp import fully_shard
from nbtrain import Trainer

def build(size):
    torch.manual_seed(0)
    off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", n_layer=2, **off)
    model.gradient_checkpointing_enable()
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
    for part in (*model.base_model.model.transformer.h, model) if size > 1 else ():
        fully_shard(part)
    rows = [list(range(1000, 1003 + row)) for row in range(9)]
    masks = [[1] * len(row) for row in rows]
    data = datasets.Dataset.from_dict({"input_ids": rows, "attention_mask": masks, "labels": rows})
    options = {"optimizer": "adamw", "lr": 1e-3, "grad_clip": 0.5, "training_seed": 0, "display": "none"}
    return Trainer(model, data, data.select(range(3)), batch_size=4 // size, metrics=["accuracy"], **options)

size = int(os.environ.get("WORLD_SIZE", 1))
trainer = build(size)
trainer.fit(steps=4)
trainer.rewind(2)
path = trainer.fit().checkpoint
if not trainer.rank:
    json.dump({key: trainer.history[key][:] for key in trainer.history}, open(f"{size}.json", "w"))
    json.dump(str(path), open(f"path-{size}.json", "w"))
if size == 1:
    sharded = build(1)
    sharded.load(json.load(open("path-2.json")))
    torch.testing.assert_close(sharded.model.state_dict(), trainer.model.state_dict(), rtol=1e-3, atol=1e-4)
else:
    torch.distributed.destroy_process_group()
"""


def test_lora_on_a_sharded_language_model_under_torchrun_makes_the_steps_of_one_process():
    Path("lora.py").write_text(LORA)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={probe.getsockname()[1]}"]
    run_python("-m", "torch.distributed.run", *meeting, "lora.py", GLOO_SOCKET_IFNAME="lo")
    run_python("lora.py")
    one, two = (json.loads(Path(f"{size}.json").read_text()) for size in (1, 2))
    assert one.keys() == two.keys() and all(two[key] == pytest.approx(one[key], rel=1e-3) for key in one)
