"""Tests and measures Megalith on this machine's GPU, from the archive of scripts/gpu-check."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fp8 import RECIPES
from gpu_jobs import Jobs
from gpu_large_models import MODELS as LARGE_MODELS
from gpu_large_models import train_large_model
from gpu_machine import TOP, Machine, Skipped, pip_libraries, require
from runs import TIMED_OUT, OutOfTime, Run, RunFailed, measure, megalith_command, peer_command
from shapes import SHAPES

CURVE = """train --mock-data --vocab-size 1000 --num-layers 2 --hidden-size 128 --seq-length 128
    --micro-batch-size 2 --global-batch-size 4 --train-iters 20 --lr 1e-3 --attention-dropout 0
    --initial-loss-scale 1024"""
MODELS = {
    "GPT-2": "",
    "Qwen3": """--swiglu --normalization RMSNorm --position-embedding-type rope --qk-layernorm
        --disable-bias-linear --num-query-groups 1 --window-size 47,0""",
    "Experts": "--num-experts 4 --disable-bias-linear --moe-aux-loss-coeff 0.01",
    "DMC": "--position-embedding-type rope --dmc-retrofit 2 --dmc-temp 1 --dmc-lr-multiplier 1",
}
LAYOUTS = {
    "tensor": "--tensor-model-parallel-size 2 --sequence-parallel",
    "pipeline": "--pipeline-model-parallel-size 2",
    "ZeRO-3 and offload": "--zero-stage 3 --offload-optimizer --offload-param",
    "context": "--context-parallel-size 2",
    "experts": "--expert-model-parallel-size 2",
}


def worst_difference(expected: Run, run: Run, tolerance: float) -> float:
    if len(run.losses) != len(expected.losses):
        raise RunFailed(f"there are {len(run.losses)} losses, not {len(expected.losses)}")
    differences = [abs(b / a - 1) for a, b in zip(expected.losses, run.losses, strict=True)]
    for difference in differences:
        if not difference <= tolerance:
            raise RunFailed(f"the losses differ by {difference:.1e}, over {tolerance:.0e}")
    return max(differences)


class Check:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.device = machine, machine.device
        self.subject = "emulated_gpu" if machine.rehearse else "gpu"
        self.seconds: dict[str, float] = {}  # Our step, by benchmark.
        self.one_rank: dict[str, Run] = {}  # By the model's flags.

    def unit_tests(self, pattern: str, *wrapper: str) -> str:
        command = [
            *self.machine.ours(45 if wrapper else 120, *wrapper),
            str(TOP / "bin/unit_tests"),
            "--gtest_brief=1",
        ]
        done = subprocess.run(
            [*command, f"--gtest_filter={pattern}"], capture_output=True, text=True
        )
        if done.returncode in TIMED_OUT:
            raise OutOfTime
        passed = re.search(r"PASSED +\] ([1-9]\d*) tests", done.stdout)
        if done.returncode != 0 or not passed:
            raise RunFailed(
                (done.stdout[:4000] + done.stderr[-2000:]) + "\nfailed, or found no GPU"
            )
        skipped = re.search(r"SKIPPED +\] ([1-9]\d*) test", done.stdout)
        return f"{passed[1]} tests" + (f", {skipped[1]} skipped" if skipped else "")

    def conformance(self, suite: str) -> str:
        return self.unit_tests(f"Every/{suite}.*/{self.subject}_*")

    def nccl_alone(self) -> str:
        try:
            return self.unit_tests(f"Every/Nccl.*/{self.subject}_1")
        except RunFailed as error:
            if "several GPUs need NCCL" in str(error):
                raise Skipped("needs libnccl.so.2, and a build that found nccl.h") from error
            raise

    def sanitizer(self, tool: str) -> str:
        program = shutil.which("compute-sanitizer")
        if self.machine.rehearse or not program:
            raise Skipped("needs a GPU and compute-sanitizer")
        wrapper = [program, f"--tool={tool}", "--error-exitcode=1", "--kernel-name=kns=megalith"]
        # NVIDIA's libraries probe for functions that a driver may lack. We check our own calls.
        wrapper += ["--report-api-errors=no", "--show-backtrace=device"]
        return self.unit_tests("Every/*Conformance.*/gpu_bf16", *wrapper)

    def train(self, flags: str, device: str, cards: int = 1) -> Run:
        program = self.machine.megalith(40, cards)
        return measure([*program, *f"{CURVE} {flags} --device {device}".split()])

    def curves(self, precision: str, tolerance: float) -> str:
        worst = 0.0
        for flags in MODELS.values():
            cpu, gpu = (self.train(f"{flags} --{precision}", d) for d in ("cpu", self.device))
            worst = max(worst, worst_difference(cpu, gpu, tolerance))
        return f"within {worst:.1e} of the CPU's"

    def fp8_curve(self, recipe: str) -> str:
        flags = f"{MODELS['Qwen3']} --ffn-hidden-size 256 --bf16 {RECIPES[recipe]}"
        gpu = self.train(flags, self.device)
        return f"within {worst_difference(self.train(flags, 'cpu'), gpu, 2e-2):.1e} of the CPU's"

    def two_ranks(self, layout: str, backend: str) -> str:
        """Over Gloo they share one card."""
        cards = 2 if backend == "nccl" else 1
        if backend == "nccl" and len(self.machine.cards) < 2:
            raise Skipped("needs two GPUs")
        model = f"--fp32 {MODELS['Experts']}" if layout == "experts" else "--fp32"
        if model not in self.one_rank:
            self.one_rank[model] = self.train(model, self.device)
        flags = f"{model} --nproc-per-node 2 --distributed-backend {backend} {LAYOUTS[layout]}"
        worst = worst_difference(self.one_rank[model], self.train(flags, self.device, cards), 1e-4)
        return f"within {worst:.1e} of one rank's"

    def weights_after(self, flags: list[str]) -> tuple[Run, object]:
        """With the checksums of what it saved, which show differences that a loss rounds away."""
        with tempfile.TemporaryDirectory() as folder:
            saving = ["--save", folder, "--no-save-optim", "--device", self.device]
            run = measure([*self.machine.megalith(40), "train", *flags, *saving])
            (manifest,) = Path(folder).glob("iter_*/megalith.json")
            return run, json.loads(manifest.read_text())["files"]

    def repeats(self, name: str) -> str:
        """At a real shape, since sums in any order may agree as long as they are short."""
        flags = replace(SHAPES[name], passes=1, dropout=0.1).megalith_flags()
        flags += ["--bf16", "--train-iters", "4"]
        first, weights = self.weights_after(flags)
        note = ""
        if "in any order" in first.log:
            flags.append("--deterministic-mode")
            first, weights = self.weights_after(flags)
            note = ", but only with --deterministic-mode"
        second, again = self.weights_after(flags)
        if (first.losses, weights) != (second.losses, again):
            raise RunFailed("two runs gave different losses or weights")
        check = re.search(r"agrees with the CPU.*\((.*)\)", first.log)
        return f"the same bits twice{note}" + (f"; start-up check {check[1]}" if check else "")

    def timed(self, name: str, flags: str = "") -> Run:
        command = [*self.machine.ours(60), *megalith_command(TOP / "bin", name), *flags.split()]
        return measure([*command, "--device", self.device, "--bf16"], may_be_cut=True)

    def fp8_benchmark(self, name: str) -> str:
        run = self.timed(name, f"{RECIPES['delayed']} --fp8-param-gather")
        usual = self.seconds.get(name) or self.timed(name).seconds
        return f"{SHAPES[name].tokens / run.seconds:,.0f} tokens/s, {usual / run.seconds:.2f}× bf16"

    def benchmark(self, name: str) -> str:
        run = self.timed(name)
        self.seconds[name] = run.seconds
        mfu = re.findall(r"MFU: (\S+)", run.log)
        return f"{SHAPES[name].tokens / run.seconds:,.0f} tokens/s" + (
            f", MFU {mfu[-1]}" if mfu else ""
        )

    def peer(self, name: str) -> str:
        require("transformers")
        command = [*self.machine.within(240), *peer_command(name), "--compile"]
        run = measure([*command, "--device", self.device, "--bf16"], may_be_cut=True)
        ratio = f"; ours is {run.seconds / self.seconds[name]:.2f}×" if name in self.seconds else ""
        return f"{SHAPES[name].tokens / run.seconds:,.0f} tokens/s{ratio}"


def rows(check: Check, jobs: Jobs) -> dict[str, Callable[[], str]]:
    shapes = ["tiny"] if check.machine.rehearse else ["gpt2-gpu", "qwen-gpu"]
    return {
        "Conformance": partial(check.conformance, "Conformance"),
        "Loss curves, fp32": partial(check.curves, "fp32", 1e-4),
        "Loss curves, bf16": partial(check.curves, "bf16", 2e-2),
        "Loss curves, fp16": partial(check.curves, "fp16", 2e-2),
        "Repeatability": partial(check.repeats, shapes[0]),
        "NCCL, a world of one": check.nccl_alone,
        **{f"Gloo, {name}": partial(check.two_ranks, name, "gloo") for name in LAYOUTS},
        **{f"NCCL, {name}": partial(check.two_ranks, name, "nccl") for name in LAYOUTS},
        **{SHAPES[name].title: partial(check.benchmark, name) for name in shapes},
        "FP8 conformance": partial(check.conformance, "Fp8Conformance"),
        **{f"FP8 loss curve, {name}": partial(check.fp8_curve, name) for name in RECIPES},
        f"FP8 speed, {SHAPES[shapes[-1]].title}": partial(check.fp8_benchmark, shapes[-1]),
        **{
            name: partial(train_large_model, check.machine, jobs.folder, name)
            for name in LARGE_MODELS
        },
        "Packed LoRA": jobs.lora,
        "Decoding": jobs.decoding,
        "memcheck": partial(check.sanitizer, "memcheck"),
        "racecheck": partial(check.sanitizer, "racecheck"),
        # Last, since compiling takes whatever time is left.
        "Packed LoRA, PEFT": partial(jobs.peer, "lora"),
        "Decoding, transformers": partial(jobs.peer, "decoding"),
        **{f"{SHAPES[name].title}, torch.compile": partial(check.peer, name) for name in shapes},
    }


def report(steps: dict[str, Callable[[], str]]) -> int:
    failures = []
    for title, step in steps.items():
        try:
            result = f"ok       {step()}"
        except Skipped as reason:
            result = f"skipped  {reason}"
        except OutOfTime:
            result = "UNKNOWN  out of time"
            failures.append(f"{title} ran out of time; --only gives fewer rows all of it")
        except RunFailed as error:
            if re.search("has no FP8|only on Hopper", str(error)):
                result = "skipped  this GPU does not have that kind of FP8"
            else:
                result = f"FAILED   {str(error).strip().splitlines()[-1][:100]}"
                failures.append(f"{title}: {error}")
        print(f"{title:<36}{result}", flush=True)
    print(*failures, sep="\n\n", end="\n" * bool(failures), file=sys.stderr)
    return int(bool(failures))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run on the CPU, at a tiny size")
    parser.add_argument("--nvidia-libs", type=Path, help="where pip put NVIDIA's libraries")
    parser.add_argument("--only", nargs="+", default=[""], help="the rows that start with these")
    args = parser.parse_args()
    nvidia = pip_libraries(args.nvidia_libs)
    if args.nvidia_libs and not nvidia:
        parser.error(f"{args.nvidia_libs} holds no cuBLAS 13 or cuDNN 9; name site-packages/nvidia")
    machine = Machine(args.rehearse, nvidia)

    with tempfile.TemporaryDirectory() as folder:
        steps = rows(Check(machine), Jobs(machine, Path(folder)))
        for start in args.only:
            if not any(title.startswith(start) for title in steps):
                parser.error(f"no row starts with '{start}'; choose from: {'; '.join(steps)}")
        heading = "Rehearsal on the CPU, with no GPU figure" if args.rehearse else "On the GPU"
        print(heading, flush=True)
        return report({k: step for k, step in steps.items() if k.startswith(tuple(args.only))})


if __name__ == "__main__":
    sys.exit(main())
