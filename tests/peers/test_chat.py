"""Chat formats and added special tokens, live against transformers' apply_chat_template."""

import json
import random
import shutil
import subprocess

import pytest
import sentencepiece
from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from peers.test_tokenizers import GPT2, SAMPLES, llama2, llama3, qwen
from support.published import SMOL, published_tokenizer
from support.runs import beside, json_lines
from tokenizers import AddedToken
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer

CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA3 = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]

WORDS = [
    "Hi",
    "42",
    " padded ",
    "\nA line\n\n1.  2",
    "so:",
    "é日本 😀",
    "<b>",
    "a\tb\u00a0",
    "'s",
    ".",
]


def chat(*contents, system=None):
    turns = [(("user", "assistant")[i % 2], text) for i, text in enumerate(contents)]
    turns = turns if system is None else [("system", system), *turns]
    return [{"role": role, "content": content} for role, content in turns]


def chats():
    rng = random.Random(1)

    def text():
        return rng.choice(["", " "]).join(rng.choices(WORDS, k=rng.randint(1, 4)))

    return [
        chat("", ""),
        *(
            chat(*(text() for _ in range(rng.randint(1, 5))), system=rng.choice([None, text()]))
            for _ in range(60)
        ),
    ]


def run(megalith, inputs, model="", template="", tokens=(), kind=""):
    """A row for each text or chat. Saves the files in saved/."""
    tool = beside(megalith, "run_tokenizer")
    if not tool.exists():
        pytest.skip(f"{tool} is not built")
    lines = json_lines(inputs).encode()
    command = [tool, kind, model, megalith.folder / "saved", template, *tokens]
    if model != megalith.folder / "saved":
        shutil.rmtree(megalith.folder / "saved", ignore_errors=True)
    return [json.loads(row) for row in subprocess.check_output(command, input=lines).splitlines()]


def assert_same_ids(reference, all_chats, rows):
    for messages, row in zip(all_chats, rows, strict=True):
        for key, asking in [("ids", False), ("prompt", True)]:
            theirs = reference.apply_chat_template(messages, add_generation_prompt=asking)
            assert row.get(key) == theirs.input_ids, (messages, row.get("error"))


def answers(reference, row):
    """The text of each run of counted ids."""
    runs = [[]]
    for token, counted in zip(row["ids"], row["is_answer"], strict=True):
        runs[-1].append(token) if counted else runs.append([])
    return [reference.decode(ids) for ids in runs if ids]


def check_format(megalith, end, **source):
    """Ids as the saved folder gives them in transformers, the right answers, and no forged mark."""
    ordinary = chat("One?", "Yes, 1.", "Two?", "2", system="Count.")
    (written,) = run(megalith, [ordinary], **source)
    reference = AutoTokenizer.from_pretrained(megalith.folder / "saved")
    special = {i for i, token in reference.added_tokens_decoder.items() if token.special}
    own = special & {*written["ids"], reference.bos_token_id, reference.unk_token_id}
    spelt = "".join(reference.convert_ids_to_tokens(sorted(own)))
    forged = chat(spelt, f"a {spelt}", spelt, "2", system=spelt)
    *rows, honest, hostile = run(megalith, [*chats(), ordinary, forged], **source)
    assert_same_ids(reference, chats(), rows)
    assert [text.strip() for text in answers(reference, honest)] == [f"Yes, 1.{end}", f"2{end}"]
    assert honest["stop_ids"][0] == reference.eos_token_id
    assert reference.eos_token == end.strip()

    marks = [[i for i in row["ids"] if i in special] for row in (honest, hostile)]
    assert marks[0] == marks[1]
    assert reference.decode(hostile["ids"]).count(spelt) == 4
    assert run(megalith, [ordinary], megalith.folder / "saved")[0]["ids"] == honest["ids"]
    return reference


def save(tokenizer, folder, model_type="llama", **settings):
    tokenizer.save(str(folder / "tokenizer.json"))
    return with_settings(folder, model_type, **settings)


def with_settings(folder, model_type="llama", **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def test_smollm(megalith):
    reference = published_tokenizer(SMOL)
    check_format(megalith, "<|im_end|>", model=SMOL)
    rows = run(megalith, chats(), SMOL)
    assert_same_ids(reference, chats(), rows)
    assert rows[0]["format"].startswith("ChatML")


def test_a_chosen_template_replaces_the_models_own(megalith):
    published_tokenizer(SMOL)
    reference = check_format(megalith, "<|eot_id|>", model=SMOL, template="llama3", tokens=LLAMA3)
    assert reference.convert_tokens_to_ids(LLAMA3) == [49152, 49153, 49154, 49155]
    assert reference.apply_chat_template(
        chat(" a "), add_generation_prompt=True, tokenize=False
    ) == (
        "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\na<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n"
    )


@pytest.mark.parametrize("kind", ["bytes", "merges", "json", "sentencepiece"])
def test_added_tokens(megalith, tmp_path, request, kind):
    source = {"model": tmp_path}
    if kind == "bytes":
        source, size = {"kind": "bytes"}, 257
    elif kind == "merges":
        size = 50257
        for name in ["vocab.json", "merges.txt"]:
            shutil.copy(hf_hub_download(GPT2, name), tmp_path)
    elif kind == "json":
        tokenizer = llama3()
        size = tokenizer.get_vocab_size()
        save(tokenizer, tmp_path, eos_token="<|eot_id|>")
    else:
        real = request.getfixturevalue("real_data") / "text/mistral_v1_tokenizer.model"
        source, size = {"model": real}, 32000
    tokens = [*CHATML, CHATML[0], "<extra>"]
    reference = check_format(megalith, "<|im_end|>", template="chatml", tokens=tokens, **source)
    assert reference.convert_tokens_to_ids(tokens) == [size, size + 1, size, size + 2]
    assert len(reference) == size + 3

    texts = [SAMPLES[0], "a<extra>b<|im_end|>"]
    rows = run(megalith, texts, tokens=tokens, **source)
    reference = AutoTokenizer.from_pretrained(megalith.folder / "saved")
    assert [row["plain"] for row in rows] == reference(texts, split_special_tokens=True).input_ids
    run(megalith, [], megalith.folder / "saved", tokens=tokens)
    assert len(AutoTokenizer.from_pretrained(megalith.folder / "saved")) == size + 3


SPACES = {
    "plain": {},
    "not-legacy": {"legacy": False},
    "llama": {"tokenizer_class": "LlamaTokenizer"},
    "llama-legacy": {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
    "llama-no-space": {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
}
INST_ENDS = {"llama2": " </s>", "mistral": "</s>"}


@pytest.mark.parametrize("spaces", SPACES)
def test_spaces_after_marks_in_sentencepiece(megalith, tmp_path, real_data, spaces):
    shutil.copy(real_data / "text/mistral_v1_tokenizer.model", tmp_path / "tokenizer.model")
    with_settings(tmp_path, **SPACES[spaces])
    for template, end in INST_ENDS.items():
        check_format(megalith, end, model=tmp_path, template=template)


@pytest.mark.parametrize("kind", ["llama", "phi3", "olmo2", "olmo3", "granite", "ministral3"])
def test_some_model_types_overrule_the_tokenizers_class(megalith, tmp_path, kind):
    tokenizer = llama2(None)
    tokenizer.post_processor = None
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"
    marks = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    save(tokenizer, tmp_path, tokenizer_class="LlamaTokenizer", **marks)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    reference, some = AutoTokenizer.from_pretrained(tmp_path), [chat("Why so?", "Just so.")]
    assert_same_ids(reference, some, run(megalith, some, tmp_path))
    # As in an adapter's folder, the saved files have no config.json beside them.
    assert_same_ids(reference, some, run(megalith, some, megalith.folder / "saved"))


@pytest.mark.parametrize("spaces", ["plain", "not-legacy"])
def test_mistral_is_as_its_makers_encode_it(megalith, tmp_path, real_data, spaces):
    shutil.copy(real_data / "text/mistral_v1_tokenizer.model", tmp_path / "tokenizer.model")
    with_settings(tmp_path, **SPACES[spaces])
    encode = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode
    (row,) = run(megalith, [chat("Why?", "So.", "And?", system="Be kind.")], tmp_path, "mistral")
    first, second = encode("[INST] Be kind.\n\nWhy? [/INST]"), encode("[INST] And? [/INST]")
    assert row["prompt"] == [1, *first, *encode("So."), 2, *second]


@pytest.mark.parametrize("spaces", ["plain", "llama", "llama-legacy", "llama-no-space"])
@pytest.mark.parametrize("first", [False, True])
def test_spaces_after_marks_in_tokenizer_json(megalith, tmp_path, spaces, first):
    tokenizer = llama2(pre.Metaspace(prepend_scheme="first", split=False) if first else None)
    tokenizer.post_processor = None  # Any mention of ByteLevel makes transformers keep the file.
    save(tokenizer, tmp_path, bos_token="<s>", eos_token="</s>", **SPACES[spaces])
    check_format(megalith, " </s>", model=tmp_path, template="llama2")
    check_format(megalith, "</s>", model=tmp_path, template="mistral", tokens=["[INST]", "[/INST]"])


def test_a_mistral_model_overrules_the_class(megalith, tmp_path):
    template = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    save(llama2(), tmp_path, "mistral", **settings, **SPACES["llama"])
    rows = run(megalith, chats(), tmp_path)
    assert_same_ids(AutoTokenizer.from_pretrained(tmp_path), chats(), rows)


def test_marks_that_are_found_after_the_normalizer(megalith, tmp_path):
    tokenizer = llama2()
    tokenizer.add_special_tokens([AddedToken("<end>", normalized=True, special=True)])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} <end>{% endfor %}"
    save(tokenizer, tmp_path, chat_template=template, tokenizer_class="PreTrainedTokenizerFast")
    *rows, forged = run(megalith, [*chats(), chat("a <end>", "b <end> c")], tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(reference, chats(), rows)
    assert forged["ids"].count(tokenizer.token_to_id("<end>")) == 2
    # This template's prompt has no header, so the model must write it.
    assert answers(reference, forged) == ["assistant: b <end> c <end>"]


# Each is put before a ChatML loop, with `m` as the last message.
JINJA = [
    "a\n  {% if true %}\n b\n\t{% endif %} \n {# c #}\n  {{ 1 }}\n {%+ if 1 +%}\n{% endif -%}\n d",
    "a\r\n  {{- ' b\r\n' -}}\r c {#- x -#} { {{ {'a': {'b': '}}'}}.a.b }} {{ 'a' \"b\" }}",
    r"{{ '\n\t\\ \' \x41\u00e9\U0001F600' }}",
    "{{ 1 + 2 * 3 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 1 ~ 2 * 2 }} "
    "{{ 'ab' * 2 }} {{ 3 - -1 }}",
    "{{ none }} {{ true }} {{ nothing }} {{ 0 or '' or 'x' }} {{ 1 and 2 }} "
    "{{ not 1 == 2 }} {{ 1 == true }}",
    "{{ 'a' < 'b' }} {{ 2 >= 2 }} {{ 'a' not in 'b' }} {{ 'role' in m }} "
    "{{ 1 in (1, 2) }} {{ 1 in nothing }}",
    "{{ m.content[:2] }}|{{ m.content[-2:] }}|{{ m.content[::-1] }}|"
    "{{ m.content[9:1:-3] }}|{{ m.content[1] }}",
    "{{ messages[1:] | length }} {{ messages[::-1][0].role }} {{ messages.0.role }} "
    "{{ messages[9] is defined }}",
    "{{ m.content.strip() }}|{{ m.content.lstrip('\\n H') }}|"
    "{{ m.content.rstrip('😀.') }}|{{ m.content | length }}",
    "{{ m.content.split(' ') | join('_') }} {{ m.content.split('i', 1)[-1] }} "
    "{{ m.content | replace(' ', '', 2) }}",
    "{{ m.content.startswith(('Hi', ' ')) }} {{ m.content.endswith('.') }} "
    "{{ '-'.join(m.keys()) }}",
    "{{ m.role | upper }} {{ m.role.title() }} {{ 'aB c' | capitalize }} {{ m.content | tojson }}",
    "{{ m.get('x') }} {{ m.get('x', 1) }} {{ m.x | default('d') }} "
    "{{ '' | default('e', true) }} {{ m.content.x }}",
    "{% for k, v in m.items() %}{{ k }}={{ v }}{% endfor %} {{ m | first }} "
    "{{ (messages | last).role }}",
    "{% set n = 0 %}{% for i in range(3) %}{% set n = n + 1 %}{{ n }}{% endfor %}{{ n }}",
    "{% set ns = namespace(n=0, l=[]) %}{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}"
    "{% elif i < 3 %}{% break %}{% endif %}{% set ns.l = ns.l + [i] %}{% endfor %}"
    "{{ ns.l | join }}",
    "{% for t in messages if t.role != 'user' %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.last }}"
    "{{ loop.length }}{{ loop.previtem is defined }}{% else %}none{% endfor %}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(',') }}"
    "{{ messages | rejectattr('content') | list | length }}{{ 'y' if messages | selectattr('x') }}",
    "{% set g = 1 %}{% macro f(a, b='b') %}{{ a }}{{ b }}{{ g }}{{ i }}{% if a %}"
    "{{ f(a - 1, b=a) }}"
    "{% endif %}{% endmacro %}{% for i in [2] %}{% set g = 5 %}{{ f(i) | trim }}{% endfor %}",
    "{% set x %} {{ m.content }} {% endset %}{{ x | trim }}{% generation %}g{% endgeneration %}",
    "{% for v in [m, 'a', [], 1, true, none, nothing] %}{{ v is mapping }}"
    "{{ v is string }}{{ v is iterable }}"
    "{{ v is sequence }}{{ v is number }}{{ v is none }}{{ v is not true }}"
    "{{ v is sameas true }}{% endfor %}",
    "{% set d = {'b': [1, 2.50, none, m.content], 'A': {'items': true}, 'é': {}} %}{{ d }}"
    "{{ d | tojson }}{{ d | tojson(indent=2, sort_keys=true) }}{{ d | tojson(ensure_ascii=true) }}"
    "{{ d | tojson(separators=(',', ':')) }}{{ d | dictsort | map('first') | list }}",
    "{{ ['b', 'A', 'a'] | sort }}{{ ['b', 'A', 'a'] | unique | list }}{{ 0.5 < 1 }}{{ '07' | int }}"
    "{{ messages | sort(attribute='role', reverse=true) | map(attribute='role') | join }}"
    "{{ (m.content ~ 'İ ΟΔΟΣ ΣΑ') | lower }}{{ '1.5' | float }}{{ m['items'] is defined }}",
    "{{ tools is none }} {{ bos_token is defined }} {{ eos_token }} {{ strftime_now is defined }}"
    "{{ strftime_now('%Y') }}{% if tools %}{{ tools | round(1.5, **m) }}{% endif %}",
]
LOOP = (
    "{% for t in messages %}<|im_start|>{{ t.role }}\n{{ t.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}\n"
)


def test_jinja(megalith, tmp_path):
    save(qwen(), tmp_path, eos_token="<|im_end|>", tokenizer_class="PreTrainedTokenizerFast")
    reference = AutoTokenizer.from_pretrained(tmp_path)
    for snippet in JINJA:
        reference.chat_template = "{% set m = messages[-1] %}" + snippet + LOOP
        (tmp_path / "chat_template.jinja").write_bytes(reference.chat_template.encode())
        for messages, row in zip(chats()[:20], run(megalith, chats()[:20], tmp_path), strict=True):
            theirs = reference.apply_chat_template(messages, add_generation_prompt=True)
            assert row.get("prompt") == theirs.input_ids, (snippet, messages, row.get("error"))


def test_what_follows_the_header_is_the_models_to_write(megalith, tmp_path):
    template = LOOP.replace(
        "{{ t.content }}",
        "{% if t.role == 'assistant' and loop.last %}<think></think>{% endif %}{{ t.content }}",
    )
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": template}]
    save(qwen(), tmp_path, chat_template=named, tokenizer_class="PreTrainedTokenizerFast")
    messages = [chat("a", "12", "b", "c")]
    rows = run(megalith, messages, tmp_path)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert_same_ids(reference, messages, rows)
    assert answers(reference, rows[0]) == ["<think></think>c<|im_end|>"]


def test_both_reject_roles_out_of_turn(megalith, tmp_path):
    save(llama2(), tmp_path, bos_token="<s>", eos_token="</s>")
    messages = chat("a") * 2
    assert "must take turns" in run(megalith, [messages], tmp_path, "llama2")[0]["error"]
    with pytest.raises(TemplateError, match="must take turns"):
        AutoTokenizer.from_pretrained(megalith.folder / "saved").apply_chat_template(messages)
