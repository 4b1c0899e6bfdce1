"""Files as people save them give the clean file's result, or a message that names the cause."""

import pytest
from support.runs import resume, tiny

FOLDER = "Données (copy 2) 世界"
LOCALES = ["C", "de_DE.UTF-8"]


def ways_of_saving(text):
    first, rest = text.split("\n", 1)
    windows = text.replace("\n", "\r\n")
    return {
        "marked": windows.encode("utf-8-sig"),
        "little-endian": ("\ufeff" + windows).encode("utf-16-le"),
        "big-endian": ("\ufeff" + text).encode("utf-16-be"),
        "old Mac": text.replace("\n", "\r").encode(),
        "mixed ends": (first + "\r" + rest.replace("\n", "\r\n", 1)).encode(),
    }


def assert_all_alike(megalith, name, clean, result_of, **others):
    """`result_of` takes a path and an environment."""
    (megalith.folder / name).write_bytes(clean.encode())
    expected = result_of(name, {})
    (megalith.folder / FOLDER).mkdir()
    path = f"{FOLDER}/{name.upper()}"
    files = {**ways_of_saving(clean), **{way: text.encode() for way, text in others.items()}}
    for i, (way, content) in enumerate(files.items()):
        (megalith.folder / path).write_bytes(content)
        assert result_of(path, {"LC_ALL": LOCALES[i % 2]}) == expected, way
    return expected


def test_plain_text(megalith):
    def tokens(path, env):
        flags = ["--output-prefix", "p", "--tokenizer-type", "bytes"]
        megalith("preprocess", "--input", path, *flags, env=env)
        return (megalith.folder / "p_text_document.bin").read_bytes()[::2]

    text = "Grüße,\n\t世界 😀 \n\nlast\n"
    assert assert_all_alike(megalith, "a.txt", text, tokens) == text.encode()


def test_a_table(megalith, checkpoint):
    def score(path, env):
        return megalith.json("eval", "--load", checkpoint, "--data-path", path, env=env)

    clean = 'prompt,completion\nCafé?,"1,5"\n"Two\nlines",Größe\n'
    result = assert_all_alike(
        megalith,
        "a.csv",
        clean,
        score,
        blank_lines=" \n" + clean.replace("\nCafé", "\n\n \t\nCafé") + "\n\n",
        spaced=clean.replace("prompt,", "prompt, ").replace("?,", "?, ").replace(",G", ", G"),
        retyped='Completion |PROMPT|\n1,5|Café?|\nGröße|"Two\nlines"|',
        joined=clean.replace('"Two', '\ufeffprompt,completion\n"Two'),
    )
    assert result["tokens"] == len("1,5Größe".encode()) + 2


def settings_from(megalith, flag):
    def settings(path, env):
        config = megalith.json("train", flag, path, "--print-config", env=env)
        return {name: row["values"] for name, row in config.items() if name != flag}

    return settings


def test_yaml(megalith):
    clean = "seed: 7  # Café\nlr: 0.25\nsave: é\npos_emb: rotary\n"
    settings = assert_all_alike(
        megalith,
        "a.yml",
        clean,
        settings_from(megalith, "--neox-config"),
        markers="---\n" + clean + "---\n",
        blank_lines="\n" + clean.replace("\n", " \n \n"),
        tabs='{\n\t"seed":\t7,\n\t"lr":0.25,\t"save": "\\u00e9", pos_emb: ROTARY}',
        aliases="wandb_group: &seed 7\n" + clean.replace("7", "*seed"),
    )
    assert [settings[flag] for flag in ("--seed", "--lr", "--save")] == [["7"], ["0.25"], ["é"]]


def test_deepspeeds_json(megalith):
    clean = '{ // Café\n"gradient_clipping": 0.25,\n"fp16": {"enabled": true}\n}\n'
    settings = settings_from(megalith, "--deepspeed_config")
    found = assert_all_alike(megalith, "a.json", clean, settings)
    assert (found["--clip-grad"], found["--fp16"]) == (["0.25"], [])


@pytest.mark.parametrize("flag", ["--neox-config", "--deepspeed_config"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"gradient_clipping": 0,5}', "a:1: `5` belongs to no key"),
        ('{\n"train_batch_size": 1,024}', "a:2: `024` belongs to no key"),
        ('{"fp16": {}},\n"gradient_clipping": 1', "follows the end of the settings"),
        ("{\u201cgradient_clipping\u201d: 1}", "curly quote"),
        ('{\u00a0"gradient_clipping": 1}', "no-break space"),
    ],
)
def test_a_slip_in_a_config_is_named(megalith, flag, text, cause):
    (megalith.folder / "a").write_bytes(text.encode())
    assert cause in megalith.error("train", flag, "a", "--print-config")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{train_batch_size:8}", "`train_batch_size:8` belongs to no key"),
        ("train_batch_size: 8\n---\ngradient_clipping: 1\n", "a:3: this follows the end"),
    ],
)
def test_a_slip_that_only_yaml_has_is_named(megalith, text, cause):
    (megalith.folder / "a").write_text(text)
    assert cause in megalith.error("train", "--neox-config", "a", "--print-config")


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("utf-16", "UTF-16"),
        ("utf-32", "UTF-32"),
        ("utf-16-le", "binary, or UTF-16 without a byte-order mark"),
        ("utf-16-be", "binary, or UTF-16 without a byte-order mark"),
    ],
)
def test_a_models_json_in_another_encoding_is_named(megalith, checkpoint, encoding, name):
    config = checkpoint / "config.json"
    config.write_bytes(config.read_text().encode(encoding))
    (checkpoint / "megalith.json").unlink()
    message = megalith.error("eval", "--load", checkpoint, "--data-path", "text.txt")
    assert f"config.json is {name}" in message


def test_digit_groups_in_flags_reach_a_configs_formulae(megalith):
    (megalith.folder / "a.yml").write_text("lr_decay_fraction: 0.5\n")
    config = megalith.json("train", "a.yml", "--train-iters", "10_000", "--print-config")
    assert config["--lr-decay-iters"]["values"] == ["5000"]


def test_a_quoted_blend_resumes(megalith, text):
    megalith(*tiny(data_path="0.7 text.txt 0.3 text.txt", save="run", exit_interval=4))
    assert megalith.json(*resume())["iteration"] == 8
