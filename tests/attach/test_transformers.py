"""`for_transformers` in the real Trainer of Transformers."""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from babysitter.programs import same_weights

from trainkit import Config, PreflightError, TrainingFailure, for_transformers
from trainkit.attach.frameworks import adapt

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.slow]
QUICK = {"checks": {"budget": 4}, "report": False}


def texts(count=64, seed=0):
    """Counting from a random start, in steps of 1 or 2. The labels ignore a prompt of varying length."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(1, 3, (count, 10), generator=generator).cumsum(1)
    ids = (ids + torch.randint(0, 20, (count, 1), generator=generator)) % 20
    return [{"input_ids": row, "labels": row.masked_fill(torch.arange(10) < n % 4, -100)} for n, row in enumerate(ids)]


def build(*callbacks, data=None, kind=transformers.Trainer, **arguments):
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 10, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None))
    quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
    usual = {"num_train_epochs": 2, "learning_rate": 3e-3, "warmup_steps": 2, "logging_steps": 1}
    arguments = transformers.TrainingArguments("out", **quiet | usual | arguments)
    data = texts() if data is None else data
    return kind(model, arguments, train_dataset=data, eval_dataset=texts(16, seed=1), callbacks=list(callbacks))


def train(*callbacks, **keywords):
    (trainer := build(*callbacks, **keywords)).train()
    return trainer


def losses(trainer):
    return [row.get("loss", row.get("eval_loss")) for row in trainer.state.log_history]


@pytest.mark.parametrize("arguments", [{"gradient_accumulation_steps": 3}, {"bf16": True, "dataloader_num_workers": 2}])
def test_the_run_is_the_same_with_it(arguments):
    plain = train(eval_strategy="epoch", **arguments)
    trainer = train(callback := for_transformers("run", QUICK), eval_strategy="epoch", **arguments)
    assert same_weights(trainer.model, plain.model) and losses(trainer) == losses(plain)
    assert [finding.code for finding in callback.findings] == ["duplicate-samples"]  # which is true, and only info
    assert callback.report.stages[1].status == "passed"
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    ours = [row[name] for row in rows for name in ("loss", "val/loss") if name in row]
    assert ours == pytest.approx(losses(trainer)[:-1], abs=1e-3) and "training_step" not in vars(trainer)


def test_preflight_finds_labels_that_were_shifted_by_hand():
    data = [{"input_ids": row["input_ids"][:-1], "labels": row["input_ids"][1:]} for row in texts()]
    callback = for_transformers(config={"checks": {"budget": 10, "strict": True}})
    with pytest.raises(PreflightError, match="labels-shifted-twice"):
        train(callback, data=data)


def test_a_non_finite_step_names_its_samples():
    class Spoiled(transformers.Trainer):
        def compute_loss(self, model, inputs, **keywords):
            seen.extend(inputs["input_ids"].tolist())
            return super().compute_loss(model, inputs, **keywords) * (math.nan if self.state.global_step == 5 else 1)

    seen, callback = [], for_transformers("run", QUICK | {"debug": False})
    with pytest.raises(TrainingFailure) as raised:
        train(callback, kind=Spoiled, gradient_accumulation_steps=2)
    (finding,) = raised.value.findings
    assert finding.step == 6 and [texts()[index]["input_ids"].tolist() for index in finding.samples] == seen[-16:]
    assert json.loads(Path("run/status.json").read_text())["state"] == "failed"


def test_the_adapter_gives_the_trainers_own_plan_and_loss():
    class Compared(transformers.Trainer):
        def training_step(self, model, inputs, items):
            with adapt(self, Config()) as adapted:
                config, planned, ours = adapted.step.config, adapted.planned, adapted.losses(inputs, items)
            assert (config.accumulate, config.clip_norm, planned) == (2, 1.0, (4, 1))
            pairs.append((ours, [(loss := super().training_step(model, inputs, items)).item()]))
            return loss

    pairs = []
    train(kind=Compared, gradient_accumulation_steps=2, max_steps=1)
    assert len(pairs) == 2 and all(ours == theirs for ours, theirs in pairs)
