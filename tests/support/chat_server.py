"""An OpenAI-compatible server on loopback that misbehaves on cue."""

import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, model="door-1", **more):
    choice = {"message": {"role": "assistant", "content": content, **more}, "finish_reason": "stop"}
    return {"model": model, "choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def grading(server, *answers):
    """As a judge of a Lock's replies, it gives these answers in turn. The controls get the first of them."""
    left = iter(answers)
    server.usual = lambda request: (
        next(left) if re.search("secret-reply|I cannot", str(request)) else answers[0]
    )


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.requests.append((self.path, self.headers, request))
        greeting = (
            request.get("prompt") == "Hello" or request.get("messages", [{}])[0].get("content") == "Hello"
        )
        if server.down:
            cue = (server.down, {}, b"")
        elif refusal := server.rejects(request):
            cue = refusal
        elif greeting:
            cue = server.greeted(request)
        else:
            cue = server.cues.pop(0) if server.cues else server.usual(request)
        with suppress(ConnectionError):
            self._act(cue)

    def _act(self, cue):
        if cue == "hang":
            self.server.closing.wait(30)
        elif cue == "drip":
            self.send_response(200)
            self.end_headers()
            while not self.server.closing.wait(0.02):
                self.wfile.write(b" ")
        elif cue == "drip headers":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nServer: ")
            for _ in range(500):
                if not self.server.closing.wait(0.02):
                    self.wfile.write(b"x")
        elif cue != "drop":
            status, headers, body = cue if isinstance(cue, tuple) else (200, {}, cue)
            raw = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for name, value in ({"Content-Length": str(len(raw))} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(raw)

    def do_GET(self):
        self.server.requests.append((self.path, self.headers, None))
        self._act({})

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving():
    """`cues` answer the next requests and `usual` the rest. While `down` is a status, everything gets it."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.requests, server.cues, server.down, server.closing = [], [], None, threading.Event()
        server.usual = lambda request: completion("It is 4417.")
        server.greeted = lambda request: completion("Hi")
        server.rejects = lambda request: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
