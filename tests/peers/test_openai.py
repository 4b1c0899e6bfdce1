"""OpenAI's own client, and tool calls as real chat templates write them."""

import json

import openai
import pytest
import torch
from peers.test_chat_templates import TEMPLATES
from support.published import SMOL, published_tokenizer
from support.runs import LLAMA, json_lines
from support.serving import serving
from transformers import AutoModelForCausalLM

ARGUMENTS = {"port": "12", "days": [1, {"at": "dawn"}], "high": True}
PROPERTIES = {"port": {"type": "string"}, "days": {"type": "array"}, "high": {"type": "boolean"}}
SCHEMA = {
    "type": "object",
    "properties": {k: v | {"description": k} for k, v in PROPERTIES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "", "parameters": SCHEMA}}
]


def test_a_real_model_answers_as_in_transformers(megalith):
    tokenizer = published_tokenizer(SMOL)
    messages = [{"role": "user", "content": "Name a café drink 😀"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    theirs = model.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = tokenizer.decode(theirs.sequences[0, -8:]).rstrip("\ufffd")

    with serving(megalith, "--load", SMOL, "--api-key", "k") as server:
        client = openai.OpenAI(base_url=server.url, api_key="k", max_retries=0)
        assert [each.id for each in client.models.list()] == [client.models.retrieve(SMOL).id]
        asked = {"model": SMOL, "messages": messages, "temperature": 0, "max_completion_tokens": 8}
        choice = client.chat.completions.create(**asked, logprobs=True, top_logprobs=3).choices[0]
        assert choice.message.content == expected
        for entry, logits in zip(choice.logprobs.content, theirs.logits, strict=True):
            values, ids = logits[0].log_softmax(0).topk(3)
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
                values.tolist(), abs=1e-3
            )
            spelt = [bytes(top.bytes).decode(errors="replace") for top in entry.top_logprobs]
            assert spelt == [tokenizer.decode(i) for i in ids]
        with client.chat.completions.stream(**asked) as stream:
            assert (
                "".join(event.delta for event in stream if event.type == "content.delta")
                == expected
            )
        chunks = client.completions.create(
            model=SMOL, prompt="The capital of France is", temperature=0, stop=".", stream=True
        )
        assert "".join(chunk.choices[0].text for chunk in chunks) == " Paris"
        with pytest.raises(openai.BadRequestError, match="shorten it"):
            client.completions.create(model=SMOL, prompt=[1] * 9000)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("template", "marks"),
    [
        ("qwen2_5", "<|im_start|> <|im_end|>"),
        ("qwen3_5_think", "<|im_start|> <|im_end|>"),
        ("llama3_1", "<|start_header_id|> <|end_header_id|> <|eot_id|>"),
        ("mistral_7b_v0_3", "[INST] [/INST] [TOOL_CALLS]"),
        ("mistral_medium_3_5", "[INST] [/INST] [TOOL_CALLS] [ARGS]"),
        ("gemma4", '<|turn> <turn|> <|tool_call> <tool_call|> <|tool_response> <|"|>'),
        ("olmo3_instruct", "<|im_start|> <|im_end|>"),
    ],
)
def test_a_model_that_learnt_a_call_makes_it(megalith, template, marks):
    """A tiny model learns one answer by heart. Its window hides the length of the prompt."""
    question = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "When?"}]
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "tide", "arguments": ARGUMENTS},
    }
    chat = [*question, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (megalith.folder / "call.jsonl").write_text(json_lines([{"messages": chat, "tools": TOOLS}]))
    source = (TEMPLATES / f"{template}.jinja").read_text().replace("bos_token", "''")
    (megalith.folder / "chat.jinja").write_text(source)
    words = f"""--data-path call.jsonl --split 1 --chat-template chat.jinja {LLAMA}
        --add-special-tokens {marks} --num-layers 2 --hidden-size 48 --num-attention-heads 4
        --window-size 24,0 --max-position-embeddings 4096 --hidden-dropout 0 --attention-dropout 0
        --tokenizer-type bytes --global-batch-size 1 --train-iters 200 --lr 1e-2 --save caller"""
    assert megalith.json("train", *words.split())["loss"] < 0.02

    with serving(megalith, "--load", "caller") as server:
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        asked = {
            "model": "caller",
            "messages": question,
            "tools": TOOLS,
            "temperature": 0,
            "max_tokens": 400,
        }
        choices = [client.chat.completions.create(**asked).choices[0]]
        named = {"type": "function", "function": {"name": "tide"}}
        if template != "mistral_7b_v0_3":  # Its bytes have a space that a real tokenizer lacks.
            choices += [
                client.chat.completions.create(**asked, tool_choice=how).choices[0]
                for how in (named, "required")
            ]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**asked, stream=True):
            state.handle_chunk(chunk)
        for choice in [*choices, state.get_final_completion().choices[0]]:
            (made,) = choice.message.tool_calls
            assert (choice.finish_reason, made.function.name) == ("tool_calls", "tide")
            assert json.loads(made.function.arguments) == ARGUMENTS
            assert not (choice.message.content or "").replace("</think>", "").strip()

        # The client's own message goes back with the tool's result.
        message = choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "At six."}
        asked |= {"messages": [*question, message, result], "max_tokens": 1}
        if template == "mistral_7b_v0_3":  # It writes a system message only before a last question.
            with pytest.raises(openai.BadRequestError, match="leaves out a turn"):
                client.chat.completions.create(**asked)
            del asked["messages"][0]
        assert client.chat.completions.create(**asked).usage.completion_tokens == 1
