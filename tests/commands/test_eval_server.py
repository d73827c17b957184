"""What `vllm-burst eval --url` sends, and what it reads from the stream."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from vllm.entrypoints.burst.evaluate.measure import Load
from vllm.entrypoints.burst.evaluate.sampling import Sampling
from vllm.entrypoints.burst.evaluate.server import Server
from vllm.entrypoints.burst.row_formats import parse_row

CALL = {"index": 0, "function": {"name": "add", "arguments": '{"a"'}}
CHUNKS = (
    {"choices": [{"delta": {"reasoning": "So: "}}]},
    {"choices": [{"delta": {"tool_calls": [CALL]}, "finish_reason": "length"}]},
    {"choices": [], "usage": {"completion_tokens": 5}},
)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send("application/json", '{"data": [{"id": "served"}], "version": "9"}')

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies.append(json.loads(body))
        events = (f"data: {json.dumps(chunk)}\n\n" for chunk in CHUNKS)
        self.send("text/event-stream", "".join(events))

    def send(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_gets_the_whole_request_and_keeps_its_own_defaults(mock):
    row = dict(
        messages=[
            {"role": role, "content": "a"} for role in ("user", "assistant", "user")
        ],
        tools=[{"type": "function", "function": {"name": "add"}}],
        response_format={"type": "json_object"},
        temperature=0.7,
        max_tokens=9,
    )
    request = Sampling({"max_tokens": 5}).apply(parse_row("", row | {"model": "other"}))
    server, replies = Server(f"http://127.0.0.1:{mock.server_port}", None), {}
    server.answer(load := Load([request], 1), replies.__setitem__)
    assert mock.bodies == [
        row
        | dict(model="served", max_tokens=5, cache_salt=load.cache_salt)
        | dict(stream=True, stream_options={"include_usage": True})
    ]
    assert (replies[0].text, replies[0].cut_off) == ('So: add{"a"', True)
    assert server.environment == {"versions": {"vllm": "9"}}
