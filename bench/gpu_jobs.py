"""gpu_check.py's rows for packed LoRA and for decoding, ours and PyTorch's, on one random model."""

import json
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

import random_llama
from gpu_machine import Machine, Skipped, require
from runs import TIMED_OUT, OutOfTime, RunFailed, measure
from shapes import WARM_UP_STEPS


def skip_if_too_large(error: RunFailed) -> None:
    if "error [gpu-oom]" in str(error):
        raise Skipped("the model does not fit this card") from error


def json_lines(command: list[str], may_be_cut: bool = False) -> list[Any]:
    """With `may_be_cut`, a command that is out of time counts if it has printed something."""
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    rows = [json.loads(line) for line in done.stdout.split("\n") if line.startswith("{")]
    if done.returncode in TIMED_OUT:
        if not (may_be_cut and rows):
            raise OutOfTime
    elif done.returncode != 0:
        raise RunFailed(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return rows


class Jobs:
    def __init__(self, machine: Machine, folder: Path) -> None:
        self.machine, self.folder = machine, folder
        self.size = "tiny" if machine.rehearse else "full"
        self.work = random_llama.WORKLOADS[self.size]
        self.rates: dict[str, float] = {}  # Ours, by job.
        self.first_loss: float | None = None

    @cached_property
    def model(self) -> Path:
        self.machine.within(0)  # Not if the time is up.
        needed = random_llama.model_bytes(self.work.shape)
        if shutil.disk_usage(self.folder).free < 1.2 * needed:
            raise Skipped(f"needs {needed / 1e9:.0f} GB in {self.folder.parent}; set TMPDIR")
        random_llama.write_model(self.work.shape, self.folder / "model")
        return self.folder / "model"

    def ours(self, command: str, flags: str) -> list[str]:
        common = ["--load", str(self.model), "--device", self.machine.device, "--bf16"]
        return [*self.machine.megalith(90), command, *common, *flags.split()]

    def lora(self) -> str:
        shape, data = self.work.shape, self.folder / "examples.jsonl"
        data.write_text("".join(json.dumps(e) + "\n" for e in random_llama.examples(self.work)))
        flags = f"""--lora-rank {random_llama.RANK} --seq-length {shape.length} --micro-batch-size 1
            --global-batch-size {shape.passes} --train-iters {WARM_UP_STEPS + shape.steps}"""
        try:
            run = measure(
                [*self.ours("train", flags), "--no-save", "--train-data-path", str(data)], True
            )
        except RunFailed as error:
            skip_if_too_large(error)
            raise
        self.rates["lora"], self.first_loss = shape.tokens / run.seconds, run.losses[0]
        return f"{self.rates['lora']:,.0f} tokens/s, {shape.title} at rank {random_llama.RANK}"

    def decoding(self) -> str:
        """New tokens over the whole time, which the prompts' passes are part of."""
        work, file = self.work, self.folder / "prompts.txt"
        file.write_text("\n".join(random_llama.prompts(work)))
        flags = f"""--tokenizer-type bytes --batch-size {work.prompts} --ignore-eos --json
            --max-new-tokens {work.new_tokens}
            --temperature {random_llama.TEMPERATURE} --top-p {random_llama.TOP_P}"""
        try:
            rows = json_lines([*self.ours("generate", flags), "--prompt-file", str(file)])
        except RunFailed as error:
            skip_if_too_large(error)
            raise
        read, made = sum(r["prompt_tokens"] for r in rows), sum(len(r["tokens"]) for r in rows)
        if made != work.prompts * work.new_tokens:
            raise Skipped("the cache does not fit this card")
        # A sequence's first token comes out of its prompt's pass.
        seconds = read / rows[-1]["prompt_tokens_per_second"]
        seconds += (made - len(rows)) / rows[-1]["batch_tokens_per_second"]
        self.rates["decoding"] = made / seconds
        return f"{made / seconds:,.0f} tokens/s, {work.shape.title} in a batch of {work.prompts}"

    def peer(self, job: str) -> str:
        require("transformers", "peft")
        if job not in self.rates:
            raise Skipped("there is no figure of ours to compare")
        script = [sys.executable, str(Path(__file__).with_name("llama_jobs_peer.py"))]
        words = [job, self.size, str(self.model), "--device", self.machine.device]
        rows = json_lines([*self.machine.within(120), *script, *words], may_be_cut=True)
        # New adapters add nothing, so the first loss shows that both did the same job.
        if job == "lora" and not abs(rows[0]["first_loss"] / self.first_loss - 1) < 2e-3:
            raise RunFailed(f"its first loss is {rows[0]['first_loss']}, ours {self.first_loss}")
        best = max(rows, key=lambda row: row["tokens_per_second"])
        how = best["how"] if len(rows) > 1 else "eager, with no time to compile"
        rate = best["tokens_per_second"]
        return f"{rate:,.0f} tokens/s, {how}; ours is {self.rates[job] / rate:.2f}×"
