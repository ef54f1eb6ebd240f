"""The parts of a mock OpenAI-compatible server."""

import json
from http.server import BaseHTTPRequestHandler


def answer(content, reason="stop", **message):
    choice = {"message": {"content": content, **message}, "text": content, "finish_reason": reason}
    return 200, {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}


def failure(status, message="it broke", **fields):
    return status, {"error": {"message": message, **fields}}


def query(request):
    return request["prompt"] if "prompt" in request else request["messages"][-1]["content"]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request | {"path": self.path, "auth": self.headers["Authorization"]})
        if response := self.server.respond(request):
            body = json.dumps(response[1]).encode()
            self.send_response(response[0])
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.send_header(*self.server.delay)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
