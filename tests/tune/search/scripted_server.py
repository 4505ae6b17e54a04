"""A server on loopback that speaks all three protocols, and answers from a script."""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    text: str = ""
    calls: dict = field(default_factory=dict)  # arguments by tool
    cut_off: bool = False
    reasoning: str | None = None
    refusal: str | None = None

    def openai(self):
        calls = [
            {
                "id": name,
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(it)},
            }
            for name, it in self.calls.items()
        ]
        message = {"role": "assistant", "content": self.text or None, "tool_calls": calls or None}
        message |= {"reasoning_content": self.reasoning, "refusal": self.refusal}
        reason = "length" if self.cut_off else "tool_calls" if calls else "stop"
        usage = {"prompt_tokens": 70, "completion_tokens": 30, "total_tokens": 100}
        return {"choices": [{"message": message, "finish_reason": reason}], "usage": usage}

    def responses(self):
        part = {"type": "output_text", "text": self.text, "annotations": []}
        part = {"type": "refusal", "refusal": self.refusal} if self.refusal else part
        done = {"status": "completed"}
        items = [{"type": "message", "id": "m", "role": "assistant", "content": [part], **done}]
        items += [
            {"type": "function_call", "call_id": name, "name": name, "arguments": json.dumps(it)}
            for name, it in self.calls.items()
        ]
        if self.reasoning is not None:
            thought = {"id": "r", "summary": [], "encrypted_content": self.reasoning}
            items.insert(0, {"type": "reasoning", **thought})
        cut = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {"output": items, "usage": {"total_tokens": 100}, **(cut if self.cut_off else done)}

    def anthropic(self):
        calls = [
            {"type": "tool_use", "id": name, "name": name, "input": arguments}
            for name, arguments in self.calls.items()
        ]
        thought = {"type": "thinking", "thinking": "", "signature": self.reasoning}
        reason = "max_tokens" if self.cut_off else "tool_use" if calls else "end_turn"
        return {
            "type": "message",
            "content": [thought] * bool(self.reasoning)
            + [{"type": "text", "text": self.text}, *calls],
            "stop_reason": "refusal" if self.refusal else reason,
            "usage": {"input_tokens": 20, "cache_read_input_tokens": 50, "output_tokens": 30},
        }


@dataclass
class Status:
    code: int
    body: str = '{"error": {"message": "no"}}'


HANG = object()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.headers = str(self.headers)
        step = server.script.pop(0) if server.script else Status(404)
        if step is HANG:
            server.closing.wait()
            return
        if isinstance(step, Say):
            forms = {"/v1/messages": step.anthropic, "/v1/responses": step.responses}
            body = forms.get(self.path, step.openai)()
            step = Status(200, json.dumps(body))
        self.send_response(step.code)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(step.body.encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.requests, server.closing = [], [], threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
