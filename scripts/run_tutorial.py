"""Runs the tutorial's commands, all but those that install, and checks what it promises."""

import contextlib
import json
import re
import socket
import subprocess
import sys
from pathlib import Path


def main(page: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        text = page.read_text().replace("8765", str(probe.getsockname()[1]))
    with contextlib.ExitStack() as stack:
        for block in re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1:]:
            if block.startswith("megalith serve"):
                server = subprocess.Popen(["sh", "-c", "exec " + block], stdout=subprocess.PIPE)
                stack.enter_context(server)
                stack.callback(server.terminate)
                assert server.stdout and server.stdout.readline().startswith(b"serving")
            else:
                output = subprocess.check_output(["sh", "-ec", block], text=True)
                print(output, end="", flush=True)
    assert output == "2021-03-03\n"
    scores = [json.loads(line) for line in Path("scores.jsonl").read_text().splitlines()]
    assert sum(row["reward"] for row in scores) > len(scores) / 2
    assert sum(row["compare"]["reward"] for row in scores) == 0
    for name in (
        "dates/last/adapter_config.json",
        "dates/curves.svg",
        "dates.gguf",
        "dates.Modelfile",
    ):
        assert Path(name).exists(), name


if __name__ == "__main__":
    main(Path(sys.argv[1]))
