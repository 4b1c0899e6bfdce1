"""A running `megalith serve`, and plain HTTP to it."""

import contextlib
import http.client
import json
import socket
import subprocess
from urllib.parse import urlsplit


class Served:
    def __init__(self, process, log):
        self.process, self._log = process, log
        line = process.stdout.readline()
        assert line, self.log
        ready = json.loads(line)
        self.url, self.model, self.port = ready["url"], ready["model"], urlsplit(ready["url"]).port

    @property
    def log(self):
        return self._log.read_text()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def send(self, path, body=None, headers=None):
        """The response, unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        headers = {"Connection": "close", **(headers or {})}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection.getresponse()

    def ask(self, path, body=None, headers=None, status=200):
        with self.send(path, body, headers) as response:
            reply = json.loads(response.read())
        assert response.status == status, reply
        return reply if status == 200 else reply["error"]["message"]

    def complete(self, status=200, **body):
        return self.ask("/v1/completions", {"temperature": 0, **body}, status=status)

    def chat(self, status=200, **body):
        return self.ask("/v1/chat/completions", {"temperature": 0, **body}, status=status)

    def stream(self, path, **body):
        with self.send(path, {"temperature": 0, "stream": True, **body}) as response:
            *events, done, rest = response.read().decode().split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]


@contextlib.contextmanager
def serving(megalith, *flags, env=None):
    log = megalith.folder / "serve.log"
    command = megalith.command("serve", "--port", 0, "--json", *flags)
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, cwd=megalith.folder, env=env, stdout=subprocess.PIPE, stderr=file
        ) as process,
    ):
        try:
            yield Served(process, log)
        finally:
            process.kill()
