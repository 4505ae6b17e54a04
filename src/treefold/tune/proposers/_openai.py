"""Responses and chat completions, on OpenAI or any compatible server."""

from collections.abc import Sequence
from typing import Any

from treefold._errors import needs_extra
from treefold.tune.proposers._chat import (
    Call,
    Chat,
    Endpoint,
    Message,
    Reply,
    Tool,
    declined,
    translated_errors,
)
from treefold.tune.search._log import without_secrets
from treefold.tune.search._loop import NoProposal

with needs_extra("tune"):
    import openai


# DeepSeek and OpenRouter demand theirs back. Others refuse any that they did not send themselves.
_REASONING_FIELDS = ("reasoning_content", "reasoning_details", "reasoning")


def openai_chat(endpoint: Endpoint, responses: bool | None) -> Chat:
    """By default Responses at OpenAI itself, whose newer models call tools only through it."""
    key, url = endpoint.credentials("OPENAI")
    client = openai.OpenAI(
        api_key=key, base_url=url, timeout=endpoint.seconds, max_retries=endpoint.retries
    )
    if responses is None:
        responses = client.base_url.host.endswith(".openai.com")
    return (Responses if responses else Completions)(client, endpoint)


class Responses:
    def __init__(self, client: openai.OpenAI, endpoint: Endpoint) -> None:
        self._client = client
        self._endpoint = endpoint

    def ask(
        self, system: str, messages: list[Message], tools: Sequence[Tool], *, may_call: bool
    ) -> Reply:
        request: dict[str, Any] = {
            "model": self._endpoint.model,
            "instructions": system,
            "input": messages,
            "max_output_tokens": self._endpoint.reply_tokens,
            "store": False,  # so the reasoning goes back with each request, encrypted
        }
        if tools:
            request["tools"] = [
                {"type": "function", "strict": False, **_function(t)} for t in tools
            ]
            request["tool_choice"] = "auto" if may_call else "none"
        with translated_errors(openai, self._endpoint):
            response = self._client.responses.create(**request)
            if response.error:
                raise NoProposal(f"the server answered: {without_secrets(response.error.message)}")
            items = response.output
            for part in (part for item in items if item.type == "message" for part in item.content):
                if part.type == "refusal":
                    raise declined(part.refusal)
            if (
                response.incomplete_details
                and response.incomplete_details.reason == "content_filter"
            ):
                raise declined("")
            return Reply(
                response.output_text,
                [item.to_dict(exclude_none=True) for item in items],
                response.usage.total_tokens if response.usage else None,
                response.status == "incomplete",
                [Call(c.call_id, c.name, c.arguments) for c in items if c.type == "function_call"],
            )

    def results(self, answers: Sequence[tuple[Call, str]]) -> list[Message]:
        return [
            {"type": "function_call_output", "call_id": call.id, "output": text}
            for call, text in answers
        ]


class Completions:
    def __init__(self, client: openai.OpenAI, endpoint: Endpoint) -> None:
        self._client = client
        self._endpoint = endpoint
        # OpenAI's reasoning models refuse the old name, and other servers ignore the new one.
        is_openai = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        self._limit_name = "max_completion_tokens" if is_openai else "max_tokens"

    def ask(
        self, system: str, messages: list[Message], tools: Sequence[Tool], *, may_call: bool
    ) -> Reply:
        request: dict[str, Any] = {
            "model": self._endpoint.model,
            "messages": [{"role": "system", "content": system}, *messages],
            self._limit_name: self._endpoint.reply_tokens,
        }
        if tools:
            request["tools"] = [{"type": "function", "function": _function(tool)} for tool in tools]
            request["tool_choice"] = "auto" if may_call else "none"
        with translated_errors(openai, self._endpoint):
            completion = self._client.chat.completions.create(**request)
            choice = completion.choices[0]
            if choice.message.refusal or choice.finish_reason == "content_filter":
                raise declined(choice.message.refusal or "")
            text = choice.message.content or ""
            sent = choice.message.to_dict(exclude_none=True)
            reasoning = {name: sent[name] for name in _REASONING_FIELDS if name in sent}
            calls = choice.message.tool_calls or []
            message: Message = {"role": "assistant", "content": text, **reasoning}
            if calls:
                message["tool_calls"] = sent["tool_calls"]
            return Reply(
                text,
                [message],
                completion.usage.total_tokens if completion.usage else None,
                choice.finish_reason == "length",
                [Call(call.id, call.function.name, call.function.arguments) for call in calls],
                reasoning,
            )

    def results(self, answers: Sequence[tuple[Call, str]]) -> list[Message]:
        return [
            {"role": "tool", "tool_call_id": call.id, "content": text} for call, text in answers
        ]


def _function(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
