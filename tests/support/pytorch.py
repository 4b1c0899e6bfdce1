"""What the tests that compare whole models with transformers share."""

import subprocess

import torch
from support.runs import beside
from transformers import AutoModelForCausalLM

PROSE = (
    "The ferry left at six, an hour before anyone on the island expected it. By the time the "
    "baker had opened her shutters, only a line of foam showed where it had been. She counted "
    "the loaves twice, set twelve aside for the school, and wondered who would carry the rest to "
    "the mainland. Her brother said that the tide was to blame; the harbour master, who had been "
    "asleep, said nothing at all. In 1987 the same thing had happened, and the café by the pier "
    "had sold nothing but toast for a week. This time they found a rowing boat, two oars of "
    "different lengths, and a boy who claimed to know the way."
)


def open_model(folder):
    """In fp32, and only if the files hold exactly the tensors that the class wants."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    model.set_experts_implementation("eager")  # The grouped one takes no odd widths.
    return model


@torch.no_grad()
def mean_loss(model, ids, length):
    """As `megalith eval` counts it: in windows that share one token, each label once."""
    total = 0.0
    for first in range(0, len(ids) - 1, length):
        window = torch.tensor(ids[first : first + length + 1])
        logits = model(window[None, :-1]).logits[0].double()
        total += torch.nn.functional.cross_entropy(logits, window[1:], reduction="sum").item()
    return total / (len(ids) - 1)


def training_samples(megalith, length, seed, count, data):
    """The first `count` that a run with those data flags trains on: [count, length + 1]."""
    command = [beside(megalith, "print_samples"), length, seed, 0, count, *data]
    printed = subprocess.check_output(list(map(str, command)), cwd=megalith.folder)
    return torch.tensor([list(map(int, line.split())) for line in printed.splitlines()])[:count]


def both_losses(megalith, name, model, tokenizer, length):
    """The loss on PROSE, from `megalith eval --load name` and from transformers' own copy."""
    (megalith.folder / "prose.txt").write_text(PROSE, encoding="utf-8")
    ours = megalith.json("eval", "--load", name, "--data-path", "prose.txt", "--seq-length", length)
    ids = [*tokenizer(PROSE).input_ids, tokenizer.eos_token_id]
    assert ours["tokens"] == len(ids) - 1
    return ours, mean_loss(model, ids, length)
