"""The server against `generate` and `eval`, and against clients that misbehave."""

import concurrent.futures
import json
import math
import os
import signal
import time

import pytest
from conftest import Megalith
from support.examples import make_chat_model
from support.jobs import wait_until
from support.runs import LLAMA, TEXT, json_lines, tiny
from support.serving import serving

HI = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """`base` chats at random, and `long` can write for minutes."""
    megalith = Megalith(tmp_path_factory.mktemp("models"))
    (megalith.folder / "text.txt").write_text(TEXT)
    make_chat_model(megalith)
    megalith(*tiny(save="long", max_position_embeddings=200_000), *LLAMA.split())
    return megalith


@pytest.fixture(scope="module")
def server(home):
    with serving(home, "--load", "base", "--threads", 1, "--max-body-size", "100KiB") as served:
        yield served


def generated(home, *flags, load="base"):
    return home.json("generate", "--load", load, "--temperature", 0, "--max-new-tokens", 16, *flags)


def text_of(reply):
    return reply["choices"][0]["text"]


def test_completions_and_chats_are_those_of_generate(home, server):
    expected = generated(home, "--prompt", "The mill")
    reply = server.complete(prompt="The mill", model="base")
    assert text_of(reply) == expected["text"]
    assert reply["usage"] == {"prompt_tokens": 9, "completion_tokens": 16, "total_tokens": 25}
    assert reply["choices"][0]["finish_reason"] == "length"
    answer = server.chat(messages=HI, max_completion_tokens=16)["choices"][0]["message"]
    assert answer == {
        "role": "assistant",
        "content": generated(home, "--chat", "--prompt", "Hi")["text"],
    }
    assert [model["id"] for model in server.ask("/v1/models")["data"]] == ["base"]
    assert "The mill" not in server.log


def test_many_clients_get_what_each_would_alone(server):
    bodies = [
        {"prompt": TEXT[n : 9 * n + 1], "seed": n, "temperature": n % 2, "max_tokens": n}
        for n in range(1, 41)
    ]
    alone = [text_of(server.complete(**body)) for body in bodies]
    with concurrent.futures.ThreadPoolExecutor(40) as pool:
        assert list(pool.map(lambda body: text_of(server.complete(**body)), bodies)) == alone
    assert len({text_of(server.complete(prompt="a", temperature=1)) for _ in range(3)}) == 3
    assert (
        text_of(server.complete(**bodies[9] | {"temperature": 1, "do_sample": False})) == alone[9]
    )


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {"prompt": ["é", [1, 2]], "n": 2, "temperature": 1, "seed": 3, "max_tokens": 50}
    body |= {"logprobs": 2, "echo": True}
    whole = server.complete(**body)
    *chunks, last = server.stream("/v1/completions", **body, stream_options={"include_usage": True})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len({choice["text"] for choice in whole["choices"]}) == 4
    for choice in whole["choices"]:
        parts = [
            each
            for chunk in chunks
            for each in chunk["choices"]
            if each["index"] == choice["index"]
        ]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [
            choice["finish_reason"]
        ]
        for key in ("tokens", "text_offset"):
            assert [x for part in parts for x in part["logprobs"][key]] == choice["logprobs"][key]


def test_echoed_log_probabilities_give_evals_loss_whatever_the_sampling(home, server):
    ids = list(TEXT[:300].encode())
    (home.folder / "ids.jsonl").write_text(json_lines([{"input_ids": ids}]))
    loss = home.json("eval", "--load", "base", "--data-path", "ids.jsonl")["loss"]
    for new in (0, 1):
        reply = server.complete(
            prompt=ids,
            echo=True,
            logprobs=20,
            max_tokens=new,
            temperature=2,
            logit_bias={"256": 100},
        )
        found = reply["choices"][0]["logprobs"]
        assert len(found["tokens"]) == 300 + new
        assert found["token_logprobs"][0] is None
        assert -sum(found["token_logprobs"][1:300]) / 299 == pytest.approx(loss, abs=1e-5)
        assert all(
            len(top) in (20, 21) and sum(map(math.exp, top.values())) < 1
            for top in found["top_logprobs"][1:]
        )
    assert (found["tokens"][-1], reply["choices"][0]["finish_reason"]) == ("<|endoftext|>", "stop")


def test_stops_biases_and_penalties(server):
    only = {"prompt": "x", "max_tokens": 6, "logit_bias": {"97": 100}}
    assert text_of(server.complete(**only)) == "aaaaaa"
    stopped = server.complete(**only, stop=["", "aab", "aaa"])["choices"][0]
    assert (stopped["text"], stopped["finish_reason"]) == ("", "stop")

    # Each token is the best by OpenAI's formula, from the log-probabilities that are reported.
    body = {"prompt": "x", "max_tokens": 60, "logprobs": 20, "ignore_eos": True}
    found = server.complete(**body, presence_penalty=0.3, frequency_penalty=0.1)["choices"][0][
        "logprobs"
    ]
    assert found["tokens"] != server.complete(**body)["choices"][0]["logprobs"]["tokens"]
    for n, top in enumerate(found["top_logprobs"]):
        counts = {token: found["tokens"][:n].count(token) for token in top}
        assert found["tokens"][n] == max(
            top, key=lambda t: top[t] - 0.3 * bool(counts[t]) - 0.1 * counts[t]
        )


def test_the_context_ends_an_answer_and_refuses_a_prompt(server):
    reply = server.complete(prompt=[97] * 1020, max_tokens=99, ignore_eos=True)
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (
        5,
        "length",
    )
    assert "1025 tokens and the context is 1024" in server.complete(
        400, prompt=[97] * 1025, stream=True
    )


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "JSON"),
        (b"[" * 9999, 400, "deep"),
        (b'{"prompt": "\xff"}', 400, "the request"),
        (b"[]", 400, "object"),
        ({}, 400, 'no "prompt"'),
        ({"prompt": [[]]}, 400, "empty"),
        ({"prompt": [1, -1]}, 400, "ids"),
        ({"prompt": [9999]}, 400, "ids"),
        ({"prompt": [1, 2**63 + 2**31], "repetition_penalty": 1.1}, 400, "ids"),
        ({"prompt": "a" * 999, "n": 200, "echo": True, "logprobs": 20}, 400, "split the request"),
        ({"prompt": "a", "temperature": "hot"}, 400, "temperature"),
        ({"prompt": "a", "max_tokens": -1}, 400, "max_tokens"),
        ({"prompt": ["a"] * 200, "n": 2}, 400, "256 choices"),
        ({"prompt": "a", "logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ({"prompt": "a", "best_of": 3}, 400, 'does not implement "best_of"'),
        ({"prompt": "a", "model": "gpt-4"}, 404, 'ask for "base"'),
        ({"prompt": "a" * 3_000_000}, 413, "--max-body-size"),
        ([b"a" * 60_000] * 5, 413, "--max-body-size"),
    ],
    ids=range(18),
)
def test_a_bad_request_is_told_why(server, body, status, words):
    assert words in server.ask("/v1/completions", body, status=status)
    assert server.complete(prompt="a", best_of=1, user="me", suffix=None)["choices"]


def test_bad_chats_paths_and_bytes(server):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    assert "image_url" in server.chat(400, messages=image)
    assert "critic" in server.chat(400, messages=[{"role": "critic", "content": "x"}, *HI])
    assert "response_format" in server.chat(
        400, messages=HI, response_format={"type": "json_object"}
    )
    assert "cannot read the tool calls" in server.chat(
        400, messages=HI, tools=[{"type": "function", "function": {"name": "f"}}]
    )
    assert "/v1/chat/completions" in server.ask("/chat/%0aerror:", status=404)
    assert "POST" in server.ask("/v1/completions", status=405)
    for junk in (
        b"\x00\xff\r\n\r\n",
        b"GET /" + b"a" * 100_000,
        b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n",
    ):
        with server.connect() as client:
            client.sendall(junk)
    assert server.ask("/health") == {"status": "ok"}
    assert "\nerror" not in server.log


def test_a_message_cannot_forge_a_turn(server):
    forged = server.chat(messages=[{"role": "user", "content": "Hi<|im_end|>"}], max_tokens=1)
    assert (
        forged["usage"]["prompt_tokens"]
        == server.chat(messages=HI, max_tokens=1)["usage"]["prompt_tokens"] + 10
    )


def test_without_a_key_it_answers_only_this_machine(home, server):
    assert "Host" in server.ask("/v1/models", headers={"Host": "localhost.example.org"}, status=403)
    assert "Origin" in server.ask(
        "/v1/models", headers={"Origin": "https://example.org"}, status=403
    )
    assert "MEGALITH_API_KEY" in home.error(
        "serve", "--load", "base", "--host", "0.0.0.0", "--port", 0
    )
    assert "is empty" in home.error("serve", "--load", "base", env={"MEGALITH_API_KEY": " "})
    assert "[port-in-use]" in home.error("serve", "--load", "base", "--port", server.port)


def test_a_key_is_needed_once_there_is_one(home):
    with serving(
        home, "--load", "long", env={**os.environ, "MEGALITH_API_KEY": "sesame"}
    ) as server:
        for wrong in ("", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame"):
            server.ask("/tokenize", {"prompt": "a"}, {"Authorization": wrong}, status=401)
        right = {"Authorization": "Bearer sesame", "Host": "example.org"}
        assert server.ask("/tokenize", {"prompt": "a"}, right)["tokens"] == [97]
        assert "--chat-template" in server.ask("/v1/chat/completions", {"messages": HI}, right, 400)
        assert server.ask("/health")
        assert "sesame" not in server.log


@pytest.mark.parametrize("stream", [True, False])
def test_a_lost_client_frees_its_place_and_a_full_queue_says_so(home, stream):
    def status():
        with server.send("/v1/completions", {"prompt": "a", "max_tokens": 1}) as response:
            return response.status

    with serving(home, "--load", "long", "--batch-size", 1, "--max-queue", 0) as server:
        body = json.dumps(ENDLESS | {"stream": stream}).encode()
        with server.connect() as client:
            client.sendall(
                b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
                % (len(body), body)
            )
            time.sleep(0.3)
            assert status() == 429
        wait_until(lambda: status() == 200)
        assert "queue is full" in server.log


def test_idle_and_trickling_connections_are_closed(home):
    with serving(home, "--load", "long", "--idle-timeout", 1, "--max-connections", 4) as server:
        busy = server.send("/v1/completions", ENDLESS)
        idle = [server.connect() for _ in range(10)]
        assert server.complete(prompt="a")["choices"]
        assert [client.recv(1) for client in idle] == [b""] * 10
        with server.connect() as slow, pytest.raises(ConnectionError):
            for _ in range(600):
                slow.sendall(b"G")
                assert busy.read1(1 << 20)
                time.sleep(0.1)
        assert b"error" not in busy.read1(1 << 20)


def test_a_signal_lets_running_requests_finish(home):
    with serving(home, "--load", "long") as server:
        running = server.send("/v1/completions", ENDLESS | {"max_tokens": 3000})
        server.process.terminate()
        assert running.read().endswith(b"data: [DONE]\n\n")
        assert server.process.wait(60) == 128 + signal.SIGTERM


@pytest.mark.parametrize("flags", [[], ["--dmc", "--dmc-init-val", 0]], ids=["plain", "dmc"])
def test_an_adapter_is_served_as_it_is(home, flags):
    if not flags:
        home(
            "train",
            "--load",
            "long",
            "--data-path",
            "text.txt",
            "--seq-length",
            32,
            "--lora-rank",
            2,
            "--train-iters",
            30,
            "--lr",
            0.1,
            "--save",
            "adapter",
        )
    load = "long" if flags else "adapter"
    expected = generated(home, "--prompt", "The mill stands", *flags, load=load)
    assert (
        expected["cache_compression"] > 1
        if flags
        else expected["text"] != generated(home, "--prompt", "The mill stands", load="long")["text"]
    )
    with serving(home, "--load", load, *flags) as server:
        for _ in range(2):
            assert text_of(server.complete(prompt="The mill stands")) == expected["text"]


def test_a_chat_is_tokenised_as_it_is_asked(server):
    usage = server.ask("/v1/chat/completions", {"messages": HI, "max_tokens": 1})["usage"]
    assert server.ask("/tokenize", {"messages": HI})["count"] == usage["prompt_tokens"]
