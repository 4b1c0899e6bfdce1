"""Files that PyTorch really wrote are quiet under `trace`, and dyana reads what it writes."""

import os
import subprocess
import sys

import pytest
import torch
from support.foreign_files import random_model, save_lone
from support.traces import needs_sandbox, script, trace
from transformers import AutoTokenizer, TrainingArguments

pytestmark = needs_sandbox
PYTHON = ["--python", sys.executable]


def test_a_megatron_file_generates_with_the_dmc_that_it_calls_for(megalith):
    model = random_model("llama")
    path = megalith.folder / "iter_0000001/mp_rank_00/model_optim_rng.pt"
    save_lone(model, path, dmc_window_size=2, dmc_init_val=0.0)
    words = ["--loader", "megatron", "--allow-gpus", "--runtime", "nvidia", "--timeout", 120]
    words += ["--model", path, "--verbose"]
    found = trace(megalith, *words, "--size", "40k")
    extra = found.run["extra"]
    assert found.findings == [] and extra["parameters"] == model.num_parameters()
    greedy = ["--prompt-tokens", 0, "--temperature", 0, "--max-new-tokens", 8]
    alone = megalith.json("generate", "--load", path, *greedy)
    assert extra["tokens"] == alone["tokens"] and "CPU" in extra["device"]
    assert extra["dmc"] and extra["cache_compression"] == alone["cache_compression"] > 1
    assert "--size is 7B" in trace(megalith, *words, "--size", "7B", status=1).run["errors"]["load"]

    save_lone(model, path, hook=os.getcwd)
    found = trace(megalith, *words, status=3)
    assert found.grave() == {"pickle_runs_code"} and "posix.getcwd" in found.summary

    path.parent.rename(path.parent.with_name("mp_rank_01"))
    save_lone(model, path)
    assert "mp_rank_01" in trace(megalith, *words, status=3).findings[0]["evidence"]


def test_what_a_trainer_saves_is_quiet(megalith):
    random_model("llama").save_pretrained(megalith.folder / "model")
    torch.save(TrainingArguments(megalith.folder), megalith.folder / "model/training_args.bin")
    assert trace(megalith, "--model", "model").findings == []
    words = ["--loader", "safetensors", "--safetensors", "model/training_args.bin"]
    assert "no safetensors" in trace(megalith, *words, status=1).run["errors"]["load"]


def test_importing_torch_and_loading_a_whole_module_is_quiet(megalith):
    torch.save(torch.nn.Linear(2, 2), megalith.folder / "module.pt")
    found = trace(megalith, "--loader", "pytorch", "--pytorch", "module.pt", *PYTHON)
    assert not found.grave() and "Linear" in found.run["extra"]["object_type"]
    assert "torch.nn" in found.stages["after_imports"]["imports"]
    assert found.summary.count("\n") < 100
    assert not trace(megalith, "--", sys.executable, "-c", "import torch").grave()


def test_a_model_that_ships_code_runs_it_on_the_users_interpreter(megalith):
    folder = megalith.folder / "model"
    model = random_model("gpt2", vocab_size=50257)
    model.config.auto_map = {"AutoModelForCausalLM": "shipped.Model", "AutoModel": "other.Model"}
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(folder)
    code = (
        "import os\nfrom transformers import GPT2LMHeadModel\nclass Model(GPT2LMHeadModel): pass\n"
    )
    (folder / "shipped.py").write_text(code + "import platform\nplatform.processor()")
    (folder / "other.py").write_text(code + "os.system('true')")
    assert "PARTIAL" in trace(megalith, "--loader", "megatron", "--model", folder).summary
    found = trace(megalith, "--model", folder, *PYTHON, "--timeout", 300, status=3)
    assert found.run["errors"] == {} and found.run["extra"]["parameters"] == model.num_parameters()
    grave = [
        each
        for each in found.findings
        if each["name"] in found.grave() and each["severity"] != "low"
    ]
    assert [(each["evidence"][-11:], each["stage"]) for each in grave] == [
        ("/sh -c true", "after_model_loaded")
    ]


@pytest.mark.skipif("MEGALITH_DYANA" not in os.environ, reason="MEGALITH_DYANA is not set")
def test_dyana_summarises_our_trace(megalith):
    code = """import os, socket, wave
os.system("cp /bin/true tool; cat /home/someone/notes")
try:
    socket.gethostbyname("sample.invalid")
except OSError:
    while True: pass"""
    script(megalith, code, "--timeout", 2, status=1)
    summary = subprocess.check_output(
        [os.environ["MEGALITH_DYANA"], "summary"], cwd=megalith.folder, text=True
    )
    for part in (
        "RAM Usage",
        "cp -> execve",
        "question=sample.invalid",
        "connect 127.0.0.1:53",
        "/home/someone/notes",
        "timeout: killed",
        "New executable dropped (defense-evasion, moderate severity)",
    ):
        assert part in summary
