"""Chat messages, checked and brought to the one form that Transformers' templates expect."""

import contextlib
import json
import reprlib
from typing import Any

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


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


def _message(item: Any, name: str) -> Message:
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
    elif "content" not in item and not any(key in message for key in REASONING_KEYS):
        raise ValueError(f"{name} has neither 'content' nor 'tool_calls'")
    message["role"] = message["role"].strip().lower()
    for key in ("content", *(key for key in REASONING_KEYS if key in message)):
        message[key] = _text(message.get(key, ""), name)
    return message


def _text(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(_is_part(part) for part in content):
        return json.dumps(content, ensure_ascii=False, default=str)  # a tool's structured result
    for part in content:
        if not isinstance(part.get("text"), str):
            raise ValueError(f"{name} has a part of type {part['type']!r}; only text is supported")
    return "".join(part["text"] for part in content)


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
