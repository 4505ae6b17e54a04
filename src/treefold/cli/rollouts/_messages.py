"""Chat messages, checked and brought to the one form that Transformers' templates expect."""

import contextlib
import json
import reprlib
import sys
from typing import Any

from treefold.cli.rollouts._images import IMAGE_PARTS, mark_of_part

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
_LABELS = {"role", "name", "tool_call_id", "weight"}


def parse_messages(value: Any, column: str) -> list[Message]:
    value = _unquoted(value)
    if not isinstance(value, list) or not value:
        raise ValueError(f"{column!r} must be a list of messages, not {reprlib.repr(value)}")
    return [_message(item, f"message {n} of {column!r}") for n, item in enumerate(value, 1)]


def parse_tools(value: Any) -> list[dict[str, Any]] | None:
    value = _unquoted(value)
    if not value:
        return None
    if not isinstance(value, list) or not all(isinstance(tool, dict) for tool in value):
        raise ValueError(f"'tools' must be a list of objects, not {reprlib.repr(value)}")
    return value


def _unquoted(value: Any) -> Any:
    """Nested data is often stored as JSON text. Text that is not JSON stays as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _from_sharegpt(item: dict[str, Any]) -> Message:
    message = dict(item)
    speaker = message.pop("from").strip().lower()
    message["role"] = _SHAREGPT_ROLES.get(speaker, speaker)
    if "value" in message and speaker == "function_call":
        calls = _unquoted(message.pop("value"))
        message["tool_calls"] = calls if isinstance(calls, list) else [calls]
    elif "value" in message:
        message["content"] = message.pop("value")
    return message


def _message(item: Any, name: str) -> Message:
    if isinstance(item, dict) and isinstance(item.get("from"), str) and not item.get("role"):
        item = _from_sharegpt(item)
    if not isinstance(item, dict) or not isinstance(item.get("role"), str):
        raise ValueError(f"{name} must be an object with a 'role', not {reprlib.repr(item)}")
    message = {key: value for key, value in item.items() if value is not None}
    calls = _unquoted(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        raise ValueError(f"{name}: 'tool_calls' must be a list, not {reprlib.repr(calls)}")
    if "function_call" in message:  # the older form of one call
        calls = [*calls, message.pop("function_call")]
    if calls:
        message["tool_calls"] = [_tool_call(call, name) for call in calls]
    elif "content" not in item and not _may_be_empty(message):
        raise ValueError(f"{name} has neither 'content' nor 'tool_calls'")
    message["role"] = message["role"].strip().lower()
    for key in ("content", *(key for key in REASONING_KEYS if key in message)):
        message[key] = _text(message.get(key, ""), name)
    return message


def _may_be_empty(message: Message) -> bool:
    """Parquet cannot tell absent content from null. Under an unknown key, it would be lost."""
    return message.keys() <= _LABELS or any(key in message for key in REASONING_KEYS)


def _text(content: Any, name: str) -> str:
    if isinstance(content, str):
        return sys.intern(content)  # rows repeat their system prompt and their history
    if not isinstance(content, list) or not all(_is_part(part) for part in content):
        return json.dumps(content, ensure_ascii=False, default=str)  # a tool's structured result
    return "".join(_part_text(part, name) for part in content)


def _part_text(part: dict[str, Any], name: str) -> str:
    if part["type"] in IMAGE_PARTS:
        return mark_of_part(part)
    if not isinstance(text := part.get("text"), str):
        raise ValueError(
            f"{name} has a part of type {part['type']!r}; only text and images are supported"
        )
    return text


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and "type" in part


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f"{name} has a tool call without a name: {reprlib.repr(call)}")
    return {
        **({"id": call["id"]} if call.get("id") else {}),
        "type": "function",
        "function": {
            "name": function["name"],
            "arguments": _unquoted(function.get("arguments") or {}),
        },
    }
