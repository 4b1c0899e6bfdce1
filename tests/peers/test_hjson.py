"""DeepSpeed reads its config with `hjson`, so a file means here what it means to that library."""

import json
import random
import re
import subprocess

import hjson
import pytest

CONFIGS = {
    "no commas": """{
  "gradient_clipping": 0.25
  "fp16": {
    "enabled": true
    "initial_scale_power": 8
  }
  "optimizer": {
    "type": "AdamW"
    "params": {
      "betas": [
        0.8
        0.95
      ]
      "lr": 3e-4
    }
  }
}""",
    "no quotes": """{
  gradient_clipping: 0.25  # A comment.
  optimizer: {
    type: AdamW
    params: {betas: [0.8 // Another.
      0.95], lr: 3e-4}
  }

  seed: 7
}""",
    "one line": """{"optimizer": {"type": "Adam" "params": {"betas": [0.8, 0.9] lr: 0.5}}}""",
    "single quotes": """{'optimizer': {'type': 'Adam'\n'params': {'lr': 0.5\n'eps': 1e-6}}}""",
    "some commas": """{"seed": 7\n, "gradient_clipping":\n0.25\n"bf16": {"enabled": true,},}""",
    "no braces": """seed: 7\nbf16: {\n  enabled: true\n}\ngradient_clipping: 0.25\n""",
    "triple quotes": """{\nours: '''\n  a: 1 } # b\n  '''\noptimizer: {type: '''Adam'''}\n}""",
    "marks in bare text": """{\nours: a /* b, [c] #\ntrain_batch_size:16\nalso: it's */ "\n}""",
    "marks in a string": """{"ours": "a, \\"b\\": [c {"\n"gradient_clipping": 0.25\n"seed": 7}""",
}


def settings(megalith, text, newline="\n"):
    (megalith.folder / "ds.json").write_text(text, newline=newline)
    config = megalith.json("train", "--deepspeed_config", "ds.json", "--print-config")
    return {flag: row["values"] for flag, row in config.items()}


def as_numbers(config):
    def number(word):
        try:
            return float(word)
        except ValueError:
            return word

    return {flag: [number(word) for word in values] for flag, values in config.items()}


@pytest.mark.parametrize("name", CONFIGS)
def test_it_gives_the_settings_that_hjson_reads(megalith, name):
    expected = as_numbers(settings(megalith, json.dumps(hjson.loads(CONFIGS[name]))))
    assert expected != as_numbers(settings(megalith, "{}"))
    for newline in ["\n", "\r\n"]:
        assert as_numbers(settings(megalith, CONFIGS[name], newline)) == expected


@pytest.mark.parametrize(
    "text",
    [
        '{"optimizer": {"type": "Adam"\n"W"}}',
        '{"bf16"\n"gradient_clipping": 1}',
        '{"gradient_clipping":\n"seed": 7}',
        '{"gradient_clipping": 1 "seed": 7}',
        '{"gradient_clipping": 1\n5\n}',
    ],
)
def test_a_slip_that_hjson_refuses_is_refused(megalith, text):
    with pytest.raises(hjson.HjsonDecodeError):
        hjson.loads(text)
    (megalith.folder / "ds.json").write_text(text)
    assert "ds.json:" in megalith.error("train", "--deepspeed_config", "ds.json", "--print-config")


BLANKS = ["", " ", "\t", "\n", "\n  ", " # ours: 1\n", "// c\n", "/* ] */", "/*\n*/"]
BITS = [*"ab7 #,:}]'\"\té", "//", "/*", "*/", "\\n", "\\u00e9", "\\ud83d\\ude00", "true", "0.5"]


def random_config(draw):
    """Some have a slip. Text in place of a number comes back in the error, which shows it."""

    def text(*more):
        return "".join(draw.choices([*BITS, *more], k=draw.randint(1, 4)))

    def value():
        form = draw.choice(['"{}"', "'{}'", "{}\n", "a{}\n", "7{}\n", "lines", "lines"])
        return (
            f"'''{text(*BLANKS, *BLANKS[3:5] * 5)}'''" if form == "lines" else form.format(text())
        )

    def member(key, value):
        quote, (a, b, c) = draw.choice(["", '"', "'"]), draw.choices(BLANKS, k=3)
        return f"{a}{quote}{key}{quote}:{b}{value}{c}{draw.choice([',', chr(10)])}"

    members = [
        member("ours", draw.choice(["{}", "[{}]", "{{x: {}}}"]).format(value())),
        member("train_batch_size", draw.choice(["16", "8 "])),
        member("gradient_clipping", draw.choice(["0.25", value(), value()])),
    ]
    draw.shuffle(members)
    config = draw.choice(["{{\n{}}}", "\n{}"]).format("".join(members))
    at = draw.randrange(len(config))
    return config[:at] + text() + config[at + 1 :] if draw.random() < 0.2 else config


def test_random_files_are_read_as_hjson_reads_them_or_refused(megalith):
    def outcome(text):
        (megalith.folder / "ds.json").write_text(text)
        words = megalith.command("train", "--deepspeed_config", "ds.json", "--print-config")
        done = subprocess.run(words, cwd=megalith.folder, capture_output=True, text=True)
        assert done.returncode in (0, 2), text
        said = done.stderr if done.returncode else re.sub(" *#.*", "", done.stdout)
        return done.returncode, re.sub(r"ds.json:\d+", "", said)

    draw, alike = random.Random(0), 0
    for text in [random_config(draw) for _ in range(50)]:
        ours = outcome(text)
        try:
            plain = json.dumps(hjson.loads(text))
        except (hjson.HjsonDecodeError, IndexError):
            assert ours[0] == 2, text
            continue
        is_alike = ours == outcome(plain)
        is_refused = ours[0] == 2 and re.search("needs straight|first line|no escape", ours[1])
        assert is_alike or is_refused, text
        alike += is_alike
    assert alike > 25
