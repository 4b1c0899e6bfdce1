"""--objective grpo, against TRL's GRPOTrainer on the completions and rewards that we logged."""

import json
import sys

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from support.families import COMMON, FAMILIES
from support.pytorch import PROSE, open_model
from support.runs import json_lines, latest, rows, steps
from transformers import AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

GROUP, PROMPTS, TEMPERATURE = 4, 3, 0.7
# The first prompt's rewards are all equal, and a reward does not apply to some completions.
REWARD = """
import json, sys
for request in map(json.loads, sys.stdin):
    ids = request["completion_ids"]
    reward = 1 if request["row"]["n"] == 0 else None if ids[0] % 5 == 0 else sum(ids) % 7
    print(json.dumps({"id": request["id"], "reward": reward}))
"""


class KeepGradients(TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        self.gradients = {name: weight.grad.clone() for name, weight in model.named_parameters()}


@pytest.mark.parametrize(
    "shape", [COMMON | {"model_type": "llama"}, FAMILIES["gemma3"]], ids=["llama", "capped"]
)
def test_gradients_match(megalith, shape):
    folder = megalith.folder
    (folder / "shape.json").write_text(json.dumps(shape))
    (folder / "text.jsonl").write_text(json_lines({"text": part} for part in PROSE.split("a")))
    flags = (
        "--data-path text.jsonl --tokenizer-type bytes --seq-length 32 --train-iters 30 --lr 0.01"
    )
    megalith(
        "train",
        "--model-config",
        "shape.json",
        *flags.split(),
        "--global-batch-size",
        4,
        "--save",
        "base",
    )
    base = latest(folder / "base")

    prompts = [{"prompt": PROSE[: 5 + 20 * n], "n": n} for n in range(PROMPTS)]
    (folder / "prompts.jsonl").write_text(json_lines(prompts))
    (folder / "reward.py").write_text(REWARD)
    # With this step and no momentum, each weight moves by exactly its gradient.
    flags = f"""--objective grpo --train-data-path prompts.jsonl --num-generations {GROUP}
        --global-batch-size {GROUP * PROMPTS} --max-completion-length 6 --temperature {TEMPERATURE}
        --lr 1e8 --adam-eps 1e8 --adam-beta1 0 --clip-grad 0 --train-iters 1
        --log-completions completions --metrics-file m --save run"""
    megalith("train", "--load", base, "--reward", f"{sys.executable} reward.py", *flags.split())
    logged = rows(folder / "completions")
    assert {row["finish_reason"] for row in logged} == {"end", "length"}
    assert None in [row["reward"] for row in logged]

    def rollouts(*_):
        ids = {key: [row[key] for row in logged] for key in ("prompt_ids", "completion_ids")}
        return ids | {"logprobs": None}

    def reward(**_):
        return [row["reward"] for row in logged]

    settings = GRPOConfig(
        output_dir=folder / "trl",
        use_cpu=True,
        bf16=False,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP * PROMPTS,
        temperature=TEMPERATURE,
        max_grad_norm=0,
        max_steps=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        gradient_checkpointing=False,
    )
    kept = KeepGradients()
    trainer = GRPOTrainer(
        open_model(base),
        reward,
        settings,
        train_dataset=Dataset.from_list(prompts),
        processing_class=AutoTokenizer.from_pretrained(base),
        rollout_func=rollouts,
        callbacks=[kept],
    )
    trainer.train()

    before, after = (
        load_file(next(path.glob("model*.safetensors"))) for path in (base, latest(folder / "run"))
    )
    for name, theirs in kept.gradients.items():
        assert torch.allclose(before[name] - after[name], theirs, rtol=0, atol=1e-5), name
    assert max(gradient.abs().max() for gradient in kept.gradients.values()) > 0.05
    (ours,) = steps(folder / "m")
    for name in (
        "loss",
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "completions/mean_length",
        "completions/clipped_ratio",
    ):
        assert ours[name] == pytest.approx(trainer.state.log_history[0][name], abs=1e-5), name
