"""The peer for bench/tuning.py: TRL's trainers with LoRA, on rows in TRL's own forms.

Writes its metrics as JSON Lines, under the names that `megalith train --metrics-file` uses.
Whatever costs time and changes no result is off, such as recomputation.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from tuning_rewards import REWARDS


class Metrics(transformers.TrainerCallback):  # type: ignore[misc, unused-ignore]
    def __init__(self, path: Path) -> None:
        self.path = path
        self.start = self.seconds = 0.0

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, _: Any, state: Any, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        row = {name.replace("eval_", "validation_"): value for name, value in logs.items()}
        with self.path.open("a") as file:
            print(
                json.dumps(row | {"iteration": state.global_step, "seconds": self.seconds}),
                file=file,
            )


def read_rows(path: Path) -> Any:
    return Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])


def load_model(args: argparse.Namespace) -> Any:
    dtype = torch.bfloat16 if args.bf16 else torch.float32
    library: Any = transformers
    options = {}
    if args.load_in_4bit:
        options["quantization_config"] = library.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    model = library.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, **options)
    for module in model.modules():  # That kernel repacks a layer for good, and has no gradient.
        module.support_avx512bf16_for_cpu = False
    return model


def trainer_for(args: argparse.Namespace, shared: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    library: Any = trl
    if args.objective == "sft":
        by_length = "group_by_length" if args.micro_batch_size > 1 else "random"
        return library.SFTTrainer, {
            "args": library.SFTConfig(train_sampling_strategy=by_length, **shared)
        }
    if args.objective == "dpo":
        return library.DPOTrainer, {"args": library.DPOConfig(**shared)}

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
        texts = [messages[0]["content"] for messages in completions]
        return list(map(REWARDS[args.reward], texts, answer))

    shared |= {"max_completion_length": args.max_completion_length, "num_generations_eval": 1}
    shared |= {"per_device_eval_batch_size": 50}
    return library.GRPOTrainer, {"args": library.GRPOConfig(**shared), "reward_funcs": reward}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", dest="model", required=True)
    parser.add_argument("--objective", choices=["sft", "dpo", "grpo"], required=True)
    parser.add_argument("--train-data-path", type=Path, required=True)
    parser.add_argument("--valid-data-path", type=Path)
    parser.add_argument("--metrics-file", type=Path, required=True)
    parser.add_argument("--reward", choices=REWARDS)
    parser.add_argument("--lr", type=float, required=True)
    for name in ("threads", "lora-rank", "global-batch-size", "micro-batch-size", "eval-interval"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--max-completion-length", type=int)
    parser.add_argument("--load-in-4bit", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--no-autocast", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as folder:
        shared = {
            "output_dir": folder,
            "use_cpu": True,
            "bf16": args.bf16 and not args.no_autocast,
            "gradient_checkpointing": False,
            "per_device_train_batch_size": args.micro_batch_size,
            "per_device_eval_batch_size": 1,
            "gradient_accumulation_steps": args.global_batch_size // args.micro_batch_size,
            "num_train_epochs": 1,
            "learning_rate": args.lr,
            "optim": "adamw_torch_fused",
            "save_strategy": "no",
            "logging_steps": 1,
            "report_to": "none",
        }
        if args.valid_data_path:
            shared |= {
                "eval_strategy": "steps",
                "eval_steps": args.eval_interval,
                "eval_on_start": True,
            }
        trainer, options = trainer_for(args, shared)
        trainer(
            load_model(args),
            train_dataset=read_rows(args.train_data_path),
            eval_dataset=args.valid_data_path and read_rows(args.valid_data_path),
            processing_class=transformers.AutoTokenizer.from_pretrained(args.model),
            peft_config=LoraConfig(
                r=args.lora_rank, lora_alpha=2 * args.lora_rank, target_modules="all-linear"
            ),
            callbacks=[Metrics(args.metrics_file)],
            **options,
        ).train()


if __name__ == "__main__":
    main()
