"""The peer for fine-tuning: TRL's SFTTrainer with LoRA, on questions and their answers.

Writes each step's loss and seconds as JSON Lines, as `megalith train --metrics-file` does, and
saves the adapter. Whatever costs time and changes no result is off, such as recomputation.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import SFTConfig, SFTTrainer


class StepTimes(TrainerCallback):  # type: ignore[misc, unused-ignore]
    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = self.seconds = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            with self.path.open("a") as file:
                print(json.dumps({"loss": logs["loss"], "seconds": self.seconds}), file=file)


def as_chat(line: str) -> dict[str, list[dict[str, str]]]:
    row = json.loads(line)
    return {
        "prompt": [{"role": "user", "content": row["question"]}],
        "completion": [{"role": "assistant", "content": row["answer"]}],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("--save", type=Path, required=True)
    parser.add_argument("--metrics-file", type=Path, required=True)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--micro-batch", type=int, default=1, help="examples, or packed rows")
    parser.add_argument("--accumulation", type=int, default=1)
    parser.add_argument("--pack", type=int, metavar="LENGTH")
    parser.add_argument("--by-length", action="store_true", help="batch examples of like length")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    factory: Any = AutoModelForCausalLM
    model = factory.from_pretrained(
        args.model, dtype=torch.bfloat16 if args.bf16 else torch.float32
    )
    with tempfile.TemporaryDirectory() as folder:
        settings = SFTConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=args.bf16,
            torch_compile=args.compile,
            gradient_checkpointing=False,
            packing=bool(args.pack),
            max_length=args.pack or 1024,
            train_sampling_strategy="group_by_length" if args.by_length else "random",
            per_device_train_batch_size=args.micro_batch,
            gradient_accumulation_steps=args.accumulation,
            num_train_epochs=1,
            learning_rate=args.lr,
            optim="adamw_torch_fused",
            save_strategy="no",
            logging_steps=1,
            report_to="none",
        )
        trainer = SFTTrainer(
            model,
            settings,
            train_dataset=Dataset.from_list(list(map(as_chat, args.data.read_text().splitlines()))),
            processing_class=AutoTokenizer.from_pretrained(args.model),
            peft_config=LoraConfig(
                r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"
            ),
            callbacks=[StepTimes(args.metrics_file)],
        )
        trainer.train()
        trainer.save_model(str(args.save))


if __name__ == "__main__":
    main()
