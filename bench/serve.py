"""The server beside llama-server with 16 clients, and with --soak under mixed, faulty load."""

import argparse
import collections
import concurrent.futures
import contextlib
import http.client
import json
import os
import random
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

CLIENTS, PROMPT, NEW = 16, 128, 128
WORDS = ["the", "mill", "stands", "by", "a", "river", "where", "herons", "wait", "until", "evening"]


def post(port: int, path: str, body: dict[str, Any] | bytes) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as client:
        client.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
        response = client.getresponse()
        return response.status, response.read()


@contextlib.contextmanager
def started(*command: object) -> Iterator[tuple[int, int]]:
    """Its port and process id, once it has answered a request."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    words = [*map(str, command), "--port", str(port)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(ConnectionError):
                    if post(port, "/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200:
                        break
                time.sleep(0.2)
            yield port, process.pid
        finally:
            process.kill()


def tokens_per_second(*command: object) -> float:
    """Each client sends two prompts that share nothing, one after the other."""

    def complete(seed: int) -> int:
        prompt = random.Random(seed).choices(range(100, 30000), k=PROMPT)
        body = {"prompt": prompt, "max_tokens": NEW, "ignore_eos": True, "temperature": 0}
        return int(json.loads(post(port, "/v1/completions", body)[1])["usage"]["completion_tokens"])

    with started(*command) as (port, _), concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        tokens = sum(pool.map(complete, range(2 * CLIENTS)))
        assert tokens == 2 * CLIENTS * NEW
        return tokens / (time.perf_counter() - start)


def compare(args: argparse.Namespace, folder: Path) -> None:
    program, threads = args.build / "megalith", len(os.sched_getaffinity(0))
    commands: dict[str, list[object]] = {
        f"megalith {flags}".strip(): [program, "serve", "--load", args.model, *flags.split()]
        for flags in ("", "--bf16")
    }
    for kind in ("bf16", "fp16"):
        gguf = folder / f"{kind}.gguf"
        subprocess.run(
            [program, "convert", "--load", args.model, "--save", gguf, f"--{kind}"],
            check=True,
            capture_output=True,
        )
        sizes = f"""--parallel {CLIENTS} --ctx-size {2 * CLIENTS * (PROMPT + NEW)}
            --threads {threads} --cache-ram 0"""
        for attention in ("on", "off"):
            commands[f"llama-server {kind}, flash attention {attention}"] = [
                args.llama,
                "--model",
                gguf,
                *sizes.split(),
                "--flash-attn",
                attention,
            ]
    rounds = [
        {name: tokens_per_second(*words) for name, words in commands.items()}
        for _ in range(args.rounds)
    ]
    speeds = {name: statistics.median(each[name] for each in rounds) for name in commands}
    peer = max(speed for name, speed in speeds.items() if name.startswith("llama"))
    for name, speed in speeds.items():
        print(f"{name}: {speed:.0f} new tokens/s, {speed / peer:.2f} of the peer's best")


def misbehave(port: int, draw: random.Random) -> str:
    kind = draw.choice(
        ["dropped", "dropped stream", "half a body", "malformed", "oversized", "not HTTP"]
    )
    if kind in ("malformed", "oversized"):
        body = (
            b" " * (9 << 20)
            if kind == "oversized"
            else b'{"prompt": [' + b"1," * draw.randrange(1 << 20)
        )
        assert post(port, "/v1/completions", body)[0] == (413 if kind == "oversized" else 400)
        return kind
    body = json.dumps(
        {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": "stream" in kind}
    ).encode()
    request = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"
        % (len(body), body)
    )
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(
            {"half a body": request[:-20], "not HTTP": draw.randbytes(999)}.get(kind, request)
        )
        time.sleep(draw.random())
    return kind


def behave(port: int, draw: random.Random) -> str:
    text = " ".join(draw.choices(WORDS, k=draw.randint(1, 100)))
    body: dict[str, Any] = {"max_tokens": draw.randint(1, 40), "stream": draw.random() < 0.5}
    if draw.random() < 0.5:
        status, reply = post(
            port, "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
        )
    else:
        status, reply = post(
            port,
            "/v1/completions",
            body | {"prompt": text, "echo": True, "logprobs": 5, "frequency_penalty": 0.1},
        )
    is_whole = reply.endswith(b"[DONE]\n\n") if body["stream"] else b'"usage"' in reply
    return "answered" if status == 200 and is_whole else "NOT ANSWERED"


def soak(args: argparse.Namespace) -> None:
    def client(seed: int) -> list[str]:
        draw, outcomes = random.Random(seed), []
        while time.monotonic() < end:
            outcomes.append((misbehave if seed % 4 == 0 else behave)(port, draw))
        return outcomes

    def resident_mib() -> float:
        time.sleep(0.5)
        return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    command = [args.build / "megalith", "serve", "--load", args.model]
    with started(*command) as (port, pid), concurrent.futures.ThreadPoolExecutor(CLIENTS) as pool:
        end = time.monotonic() + 60 * args.soak
        outcomes = pool.map(client, range(CLIENTS))
        for minute in range(1, args.soak + 1):
            samples = []
            while time.monotonic() < end - 60 * (args.soak - minute):
                samples.append(resident_mib())
            print(
                f"{minute} min: {statistics.median(samples):.0f} MiB, at most {max(samples):.0f}",
                flush=True,
            )
        counts = collections.Counter(outcome for some in outcomes for outcome in some)
        print(dict(counts), f"and {len(os.listdir(f'/proc/{pid}/fd'))} files still open")
        assert "NOT ANSWERED" not in counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, help="llama-server")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, metavar="MINUTES")
    parser.add_argument("--build", type=Path, default=Path("build/release"))
    args = parser.parse_args()
    if args.soak:
        return soak(args)
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
