"""Messages, on Anthropic or any compatible server."""

import json
from collections.abc import Sequence
from typing import Any

from treefold._errors import needs_extra
from treefold.tune.proposers._chat import (
    Call,
    Endpoint,
    Message,
    Reply,
    Tool,
    declined,
    translated_errors,
)

with needs_extra("tune"):
    import anthropic


class AnthropicChat:
    def __init__(self, endpoint: Endpoint) -> None:
        key, url = endpoint.credentials("ANTHROPIC")
        self._endpoint = endpoint
        self._client = anthropic.Anthropic(
            api_key=key, base_url=url, timeout=endpoint.seconds, max_retries=endpoint.retries
        )

    def ask(
        self, system: str, messages: list[Message], tools: Sequence[Tool], *, may_call: bool
    ) -> Reply:
        request: dict[str, Any] = {
            "model": self._endpoint.model,
            "system": system,
            "messages": messages,
            "max_tokens": self._endpoint.reply_tokens,
            "timeout": self._endpoint.seconds,  # without one, the SDK refuses long replies
        }
        if tools:
            request["tools"] = [
                {
                    "name": tool.name,
                    "description": tool.description,
                    "input_schema": tool.parameters,
                }
                for tool in tools
            ]
            request["tool_choice"] = {"type": "auto" if may_call else "none"}
        with translated_errors(anthropic, self._endpoint):
            message = self._client.messages.create(**request)
            blocks = [b for b in message.content if b.type != "text" or b.text.strip()]
            if message.stop_reason == "refusal":
                raise declined("")
            content = [block.to_dict(exclude_none=True) for block in blocks]
            return Reply(
                "".join(block.text for block in blocks if block.type == "text"),
                [{"role": "assistant", "content": content}],
                _tokens(message.usage) if message.usage else None,
                message.stop_reason in ("max_tokens", "model_context_window_exceeded"),
                [Call(b.id, b.name, json.dumps(b.input)) for b in blocks if b.type == "tool_use"],
            )

    def results(self, answers: Sequence[tuple[Call, str]]) -> list[Message]:
        blocks = [
            {"type": "tool_result", "tool_use_id": call.id, "content": text}
            for call, text in answers
        ]
        return [{"role": "user", "content": blocks}]


def _tokens(usage: anthropic.types.Usage) -> int:
    cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    return usage.input_tokens + cached + usage.output_tokens
