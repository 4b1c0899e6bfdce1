"""--objective dpo, against TRL's DPOTrainer."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from support.pytorch import PROSE, open_model
from support.runs import LLAMA, json_lines, latest, steps, tiny
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

STEPS, RATE, BETA = 10, 1e-3, 0.2
EPSILON = 1e-4  # With a smaller one, Adam makes a full step of a gradient that is only rounding.
METRICS = ["loss", "grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins"]


def preferences():
    lot = random.Random(0)

    def words():
        return " ".join(lot.choices(PROSE.replace("é", "e").split(), k=lot.randint(1, 5)))

    # TRL puts nothing between a prompt and an answer, and we put nothing after a line break.
    return [{"prompt": words() + "\n", "chosen": words(), "rejected": words()} for _ in range(6)]


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_ten_steps_match(megalith, lora):
    (megalith.folder / "text.txt").write_text(PROSE)
    shape = {"hidden_size": 32, "max_position_embeddings": 512, "init_method_std": 0.1}
    shape["attention_dropout"] = 0  # TRL turns off only the dropout that is a module.
    megalith(*tiny(**shape, split="1,0,0", save="base"), *LLAMA.split())
    start = base = latest(megalith.folder / "base")
    model = open_model(base)
    if lora:  # One that has been trained, so that the reference is not the base.
        torch.manual_seed(0)
        config = LoraConfig(r=3, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(model, config).save_pretrained(start := megalith.folder / "adapter")
        model = PeftModel.from_pretrained(open_model(base), start, is_trainable=True)

    rows = preferences()
    (megalith.folder / "pairs.jsonl").write_text(json_lines(rows))
    flags = f"""--objective dpo --dpo-beta {BETA} --train-data-path pairs.jsonl --seq-length 512
        --global-batch-size 2 --epochs {STEPS} --lr {RATE} --lr-decay-style constant
        --lr-warmup-iters 0 --weight-decay 0 --adam-beta2 0.999 --clip-grad 1 --metrics-file m
        --adam-eps {EPSILON}"""
    megalith("train", "--load", start, "--no-save", *flags.split())

    settings = DPOConfig(
        output_dir=megalith.folder / "trl",
        use_cpu=True,
        bf16=False,
        beta=BETA,
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        lr_scheduler_type="constant",
        per_device_train_batch_size=len(rows),
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        gradient_checkpointing=False,
    )
    # TRL appends the end token as text.
    tokenizer = AutoTokenizer.from_pretrained(base, split_special_tokens=False)
    reference = None if lora else open_model(base)
    data = Dataset.from_list(rows)
    trainer = DPOTrainer(model, reference, settings, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    for ours, theirs in zip(
        steps(megalith.folder / "m"), trainer.state.log_history[:-1], strict=True
    ):
        for name in METRICS:
            assert ours[name] == pytest.approx(theirs[name], abs=1e-4, rel=1e-4), (name, ours)
    assert ours["loss"] < 0.5 and ours["rewards/accuracies"] == theirs["rewards/accuracies"]
