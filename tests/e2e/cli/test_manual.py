"""The commands that the manual and --help show, run as they stand on tiny stand-ins."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from conftest import Megalith
from support.nodes import can_mount
from support.runs import LLAMA, ROOT, TEXT, tiny
from support.serving import serving
from support.traces import PYTHON

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += [ROOT / "CHANGELOG.md", ROOT / "examples/README.md"]
STAND_IN_SIZE = "73k"
# Added to a line, so that it is over in a moment.
BRIEFLY = {
    "train": "--exit-interval 1 --eval-iters 1 --seq-length 64",
    "generate": "--max-new-tokens 2",
    "eval --reward": "--max-new-tokens 2",
    "bench": "-e 4K -n 1 -w 0",
}
# These wait for other hosts, name a cluster's folders or are of full size. They go as far as their
# flags.
NEEDS_A_CLUSTER = re.compile("--node-rank|/shared/|/run train$")


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    lines = re.split("[\n;]", re.sub(r"(^| +)#.*", "", "".join(blocks).replace("\\\n", "")))
    return [
        line.strip()
        for line in lines
        if re.match(r" ?(srun |\w+=\S+ )*(megalith |examples/)", line)
    ]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    megalith = Megalith(folder := tmp_path_factory.mktemp("stand-ins"))
    documents = "".join(json.dumps({"text": line}) + "\n" for line in TEXT.splitlines())
    pairs = (json.dumps({"prompt": f"{n}?", "completion": "No."}) + "\n" for n in range(40))
    neox = "{num_layers: 1, hidden_size: 16, num_attention_heads: 2, seq_length: 64}"
    files = {
        "text.txt book.txt held-out.txt corpus data/a.txt": TEXT,
        "web.txt": TEXT,
        "code.txt": TEXT.upper(),
        "maths.txt": TEXT.title(),
        "corpus.jsonl books.jsonl books.jsonl.zst": documents,
        "examples.jsonl test.jsonl questions.jsonl": "".join(pairs),
        "preferences.jsonl": '{"prompt": "Who?", "chosen": "I.", "rejected": "No."}\n' * 40,
        "sums.jsonl": '{"prompt": "2 + 2?", "answer": "4"}\n' * 40,
        "gsm8k/train.jsonl": '{"question": "Who?", "answer": "I."}\n' * 40,
        "govreport/train.jsonl govreport/validation.jsonl": '{"input_ids": [1, 2, 3]}\n' * 8,
        "quiz.jsonl": '{"question": "Who?", "choices": ["I", "No"], "answer": 0}\n',
        "job.yaml": "load: MODEL\ndata-path: examples.jsonl\nlora-rank: 2\nsave: from-yaml",
        "test.csv": "question,answer\nWho?,I.\n",
        "configs/125M.yml": neox,
        "configs/local_setup.yml": "{data_path: book.txt, train_iters: 9}",
        "slurm-4121.out": "torch.OutOfMemoryError: CUDA out of memory.\n",
        "train.py evaluate.py": "print('done')\n",
    }
    for names, text in files.items():
        for path in map(folder.joinpath, names.split()):
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(PYTHON)
    (folder / "bin/megalith").symlink_to(megalith.program)

    shape = {"num_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 4096}
    megalith(*tiny(**shape, train_iters=1, save="run"))
    chat = "--data-path examples.jsonl --chat-template chatml --add-special-tokens"
    chat += " <|im_start|> <|im_end|>"
    megalith("train", "--load", "run", "--finetune", *chat.split(), "--save", "chat")
    for name in ("openai-community/gpt2", "MODEL"):
        megalith("convert", "--load", "chat", "--save", name)
    llama = LLAMA + " --tokenizer-model MODEL --ffn-hidden-size 64 --max-position-embeddings 4096"
    megalith(
        *tiny(hidden_size=64, num_attention_heads=4, train_iters=1, save="wide"), *llama.split()
    )
    megalith("convert", "--load", "wide", "--save", "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copy(folder / "HuggingFaceTB/SmolLM2-135M-Instruct/config.json", folder / "model.json")
    (folder / "meta-llama").mkdir()
    for size in ("7b", "70b"):
        (folder / f"meta-llama/Llama-2-{size}-hf").symlink_to(
            "../HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    (folder / "examples").symlink_to(ROOT / "examples")
    megalith("convert", "--load", "chat", "--save", "checkpoints", "--to", "megatron")
    shutil.copy(folder / "checkpoints/release/mp_rank_00/model_optim_rng.pt", folder)
    shutil.copytree(folder / "checkpoints/release", folder / "checkpoints/global_step1000")
    shutil.copy(folder / "MODEL/tokenizer.json", folder / "tokenizer.model")
    shutil.copy(ROOT / "tests/goldens/format-1/trace.json", folder)
    return folder


def run_all(lines, folder):
    for line in lines:
        line = re.sub(r"(?<= )(…|\.\.\.)( |$)", r"--data-path book.txt\2", line)
        words = shlex.split(line.removeprefix("srun "))
        env = {**os.environ, "PATH": f"{folder}/bin:/usr/bin:/bin", "SIZE": STAND_IN_SIZE}
        while "=" in words[0]:
            name, value = words.pop(0).split("=")
            env.setdefault(name, value)
        command = "trace" if "untrusted" in words[0] else words[1]
        loaded = words[words.index("--load") + 1] if "--load" in words else "MODEL"
        if command != "train" and not (folder / loaded).exists():  # Another page trained it.
            (folder / loaded).symlink_to("MODEL")
        if NEEDS_A_CLUSTER.search(line):
            words = [word.replace("/shared/", "") for word in words] + ["--print-config"]
        elif command == "trace" and ("venv/" in line or not can_mount()):
            words.insert(1 + (words[0] == "megalith"), "--help")  # tests/peers has the PyTorch.
        elif command == "serve":
            with serving(Megalith(folder), *words[2:], "--port", 0, env=env):
                continue
        elif "--size" in words:
            words[words.index("--size") + 1] = STAND_IN_SIZE
        else:
            words += BRIEFLY.get(
                f"{command} --reward" * ("--reward" in words), BRIEFLY.get(command, "")
            ).split()
        done = subprocess.run(words, cwd=folder, env=env, input=b"Who?\n", capture_output=True)
        found_something = command == "doctor" and done.returncode == 3
        assert done.returncode == 0 or found_something, f"{line}\n{done.stderr.decode()}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if commands_in(page) and page.name != "tutorial.md"],
    ids=lambda page: page.name,
)
def test_a_page_runs_from_top_to_bottom(page, stand_ins, tmp_path):
    run_all(commands_in(page), shutil.copytree(stand_ins, tmp_path / "here", symlinks=True))


def test_every_help_opens_with_an_example_that_runs(megalith, stand_ins, tmp_path):
    usage = megalith("--help").stdout
    assert usage.startswith("Example:\n  megalith ")
    examples = []
    for name in re.findall(r"^  ([a-z]+)  ", usage, re.MULTILINE):
        heading, example = megalith(name, "--help").stdout.splitlines()[:2]
        assert (heading, example.split()[:2]) == ("Example:", ["megalith", name])
        examples.append(example)
    run_all(examples, shutil.copytree(stand_ins, tmp_path / "here", symlinks=True))


def test_links_lead_to_a_file_and_a_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"


def test_the_files_of_the_repository_that_a_page_names_exist():
    pattern = r"`((?:src|tests|scripts|bench)/[\w./-]*)[` ]"
    named = {(page.name, path) for page in PAGES for path in re.findall(pattern, page.read_text())}
    assert named
    # The recipe for a family has the reader create this file.
    named.discard(("architecture.md", "src/model/families/seed_oss.cc"))
    assert [(page, path) for page, path in sorted(named) if not (ROOT / path).exists()] == []
