"""What a row's columns mean, in the shapes that trainers and data sets write."""

import json
import re
import reprlib
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

from treefold.cli.rollouts import _ids
from treefold.cli.rollouts._images import MARK, has_placeholder, place_images
from treefold.cli.rollouts._messages import Message, parse_messages, parse_tools
from treefold.cli.rollouts._rollout import Body, Chat, Piece, common_start
from treefold.cli.rollouts._row import Row

# The names that are tried, in order, when no option gives one.
_MESSAGES = ("messages", "conversations", "conversation")
_PROMPT_IDS = ("prompt_ids", "prompt_token_ids", "prompt_input_ids")
_PROMPTS = ("prompt", "instruction", "input", "question", "problem", "query", *_PROMPT_IDS)
_COMPLETION_IDS = ("completion_ids", "response_ids", "output_ids")
_COMPLETIONS = ("completion", "completions", "output", "outputs", "response", "responses")
_CHOSEN = ("chosen", "chosen_ids", "chosen_input_ids")
_SYSTEM = ("system", "system_prompt")
_IMAGES = ("images", "image", "image_url", "image_path")

_NO_IMAGES = (
    "Images were not counted where the file does not show which stands where: beside ids, or at "
    "a placeholder with no image. Rows whose images differ share less than is shown."
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user named."""

    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    ids: str | None = None
    mask: str | None = None
    reward: str | None = None
    group: str | None = None
    ignored: tuple[str, ...] = ()


class _Completion(NamedTuple):
    column: str
    number: int  # in its column
    value: Any


def bodies_of(row: Row, named: Columns) -> tuple[list[Body], bool]:
    """A row's rollouts, and whether they are a chosen one and a rejected one."""
    bodies, is_preference = _bodies(row, named)
    if named.mask and row.find([], named.mask) not in row.used:
        raise ValueError(f"the mask {named.mask!r} needs ids, but this row was read as text")
    if (images := row.find(_IMAGES)) and images in row.filled and images not in row.used:
        row.notes.append(_NO_IMAGES)
    return bodies, is_preference


def _bodies(row: Row, named: Columns) -> tuple[list[Body], bool]:
    preference = [] if named.completion else _preference(row)
    completion = row.find([*_COMPLETIONS, *_COMPLETION_IDS], named.completion)
    prompt = row.find(_PROMPTS, named.prompt)
    if named.prompt or (named.completion and prompt and not (named.messages or named.ids)):
        pass
    elif not named.messages and (ids := row.find(["input_ids"], named.ids)):
        prompt, completion = ids, row.find(_COMPLETION_IDS, named.completion)
        if not (preference or (completion and _follows(row, ids, completion))):
            return [_ids.whole_sequence(row, ids, named.mask)], False
    elif (messages := row.find(_MESSAGES, named.messages)) and not (
        preference and prompt and not named.messages
    ):
        chat = parse_messages(row.peek(messages), messages)
        is_open = chat[-1]["role"] != "assistant" or completion in ("completions", "responses")
        if not (preference or named.completion or (completion and is_open)):
            chat = _opening(row, messages, "messages")
            return [_chat([], chat, parse_tools(row.optional(["tools"], "tools")), messages)], False
        prompt = messages
    elif (
        not (named.completion or preference) and row.find(_PROMPT_IDS) and row.find(_COMPLETION_IDS)
    ):
        prompt, completion = row.find(_PROMPT_IDS), row.find(_COMPLETION_IDS)  # as sampled

    if preference:
        return _preferred(row, prompt, preference, named.mask), True
    if prompt is None or completion is None:
        raise ValueError(
            f"found no {'prompt' if prompt is None else 'completion'}; {row.listing()}. "
            "Name the columns with --prompt-column and --completion-column, "
            "--messages-column or --ids-column."
        )
    return _after_prompt(row, prompt, _completions(row, completion, prompt), named.mask), False


def _follows(row: Row, ids: str, completion: str) -> bool:
    """Whether `ids` is only the prompt, as in a server's log, and not the whole sequence."""
    whole, end = row.peek(ids), row.peek(completion)
    if row.find(_PROMPT_IDS) or not (_ids.is_ids(whole) and isinstance(end, list)):
        return not row.find(_PROMPT_IDS)
    return bool(whole[len(whole) - len(end) :] != end)


def _preference(row: Row) -> list[_Completion]:
    chosen = row.find(_CHOSEN)
    rejected = chosen and row.find([chosen.strip().lower().replace("chosen", "rejected")])
    if not (chosen and rejected):
        return []
    return [_Completion(column, 0, row.take(column, "completion")) for column in (chosen, rejected)]


def _preferred(
    row: Row, prompt: str | None, pair: list[_Completion], mask: str | None
) -> list[Body]:
    """Many data sets repeat the prompt in both sides, or have it there alone."""
    if all(isinstance(side.value, list) and _is_chat(side.value) for side in pair):
        chats = [parse_messages(side.value, side.column) for side in pair]
        if prompt is None or chats[0][0]["role"] in ("system", "user"):
            shared = min(len(chat) - 1 for chat in chats)
            shared = next((n for n in range(shared) if chats[0][n] != chats[1][n]), shared)
            ends = [s._replace(value=chat[shared:]) for s, chat in zip(pair, chats, strict=True)]
            return _chats(row, _with_context(row, chats[0][:shared]), ends)
    if prompt is None and all(isinstance(side.value, str) for side in pair):
        start = common_start(pair[0].value, pair[1].value)
        start = start[: max(map(start.rfind, " \n")) + 1].rstrip(" ")  # not within a word
        given = Piece(_with_system(row, start), scored=False)
        return [[given, Piece(side.value[len(start) :], scored=True)] for side in pair]
    if prompt is None and all(_ids.is_ids(side.value) for side in pair):
        return [_ids.completion_pieces(row, side.column, side.value, 0, 0, mask) for side in pair]
    if prompt is None:
        raise ValueError(f"found no prompt; {row.listing()}. Name it with --prompt-column.")
    if _ids.is_ids(pair[0].value):
        prompt = row.find(_PROMPT_IDS) or prompt
    return _after_prompt(row, prompt, pair, mask)


def _completions(row: Row, column: str, prompt: str) -> list[_Completion]:
    """A list of messages or of ids is one completion; any other list holds several."""
    value = row.take(column, "completion")
    names_ids = re.search("(ids|tokens)$", column.lower())
    is_plural = column.lower().endswith("s") and not names_ids
    if not isinstance(value, list):
        values = [value]
    elif not value and not names_ids:
        raise ValueError(f"{column!r} is an empty list")
    elif _ids.is_ids(value):
        are_answers = is_plural and not _ids.is_ids(row.peek(prompt))
        if are_answers:
            row.notes.append(
                f"The numbers in {column!r} are read as answers. Call it 'completion_ids' if they "
                "are the ids of one."
            )
        values = value if are_answers else [value]
    elif all(isinstance(item, dict) for item in value):
        # Assistant messages alone, under a plural name, are alternatives rather than turns.
        roles = {message["role"] for message in parse_messages(value, column)}
        values = value if is_plural and roles == {"assistant"} else [value]
    else:
        values = value
    return [
        _Completion(column, number, json.dumps(item) if isinstance(item, int | float) else item)
        for number, item in enumerate(values)
    ]


def _after_prompt(
    row: Row, column: str, completions: list[_Completion], mask: str | None
) -> list[Body]:
    prompt = row.peek(column)
    is_chat = column in _MESSAGES or _is_chat(prompt) or row.find(["history"]) in row.filled
    if is_chat or any(_is_chat(completion.value) for completion in completions):
        return _chats(row, _opening(row, column, "prompt"), completions)
    if isinstance(_text_or_ids(prompt, column), str):
        given, length = Piece(_with_system(row, _prompt_text(row, column)), scored=False), 0
    else:
        given, length = _ids.prompt_piece(row, column), len(prompt)
    return [
        [given, Piece(value, scored=True)]
        if isinstance(_text_or_ids(value, name), str)
        else [given, *_ids.completion_pieces(row, name, value, number, length, mask)]
        for name, number, value in completions
    ]


def _text_or_ids(value: Any, column: str) -> Any:
    if isinstance(value, str) and column.lower().endswith("_ids"):
        raise ValueError(f"{column!r} must be a list of token ids, not {reprlib.repr(value)}")
    if isinstance(value, str) or (
        isinstance(value, list) and not any(isinstance(item, str) for item in value)
    ):
        return value
    raise ValueError(f"{column!r} must hold text, messages or ids, not {reprlib.repr(value)}")


def _prompt_text(row: Row, column: str) -> str:
    """An instruction is followed by what it is about, as in Alpaca's rows and Dolly's."""
    parts = [row.take(column, "prompt")]
    if column == row.find(["instruction"]):
        parts += [_text(row, [name], "prompt") for name in ("input", "context")]
    return "\n\n".join(filter(None, parts))


def _text(row: Row, usual: tuple[str, ...] | list[str], role: str) -> str:
    value = row.optional(usual, role)
    if isinstance(value, list | dict):
        raise ValueError(f"{row.find(usual)!r} must hold text, not {reprlib.repr(value)}")
    return "" if value is None else str(value)


def _with_system(row: Row, prompt: str) -> str:
    system = _text(row, _SYSTEM, "system prompt")
    [prompt] = _with_images(row, [prompt], 0)
    # A prompt that a chat template has written holds its system prompt already.
    is_there = not system or (len(prompt) > len(system) and system in prompt[: len(system) + 64])
    return sys.intern(prompt if is_there else f"{system}\n\n{prompt}")


def _with_images(row: Row, texts: list[str], default: int) -> list[str]:
    column = row.find(_IMAGES)
    if column and column in row.filled:
        images = row.take(column, "images")
        if any(map(has_placeholder, texts)) or not any(map(MARK.search, texts)):
            return place_images(texts, images, default)
    elif any(map(has_placeholder, texts)):
        row.notes.append(_NO_IMAGES)
    return texts


def _is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict)


def _opening(row: Row, column: str, role: str) -> list[Message]:
    value = row.take(column, role)
    if isinstance(value, str) and role == "prompt" and column not in _MESSAGES:
        messages = [{"role": "user", "content": _prompt_text(row, column)}]
    else:
        messages = parse_messages([value] if isinstance(value, dict) else value, column)
    return _with_context(row, (_history(row) if role == "prompt" else []) + messages)


def _history(row: Row) -> list[Message]:
    """Earlier turns, as messages or as Alpaca's pairs of a question and an answer."""
    history = row.optional(["history"], "prompt") or []
    if isinstance(history, list) and all(isinstance(x, list) and len(x) == 2 for x in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    return parse_messages(history, "history") if history else []


def _with_context(row: Row, messages: list[Message]) -> list[Message]:
    """Adds the row's system prompt and its images."""
    system = {"role": "system", "content": _text(row, _SYSTEM, "system prompt")}
    if system["content"] and messages[:1] != [system]:
        messages = [system, *messages]
    if not messages:
        return []
    first_user = next((n for n, message in enumerate(messages) if message["role"] == "user"), 0)
    texts = _with_images(row, [message["content"] for message in messages], first_user)
    return [{**m, "content": sys.intern(text)} for m, text in zip(messages, texts, strict=True)]


def _chats(row: Row, given: list[Message], completions: list[_Completion]) -> list[Body]:
    tools = parse_tools(row.optional(["tools"], "tools"))
    chats: list[Body] = []
    for column, _, value in completions:
        if isinstance(value, str):
            value = {"role": "assistant", "content": value}
        sampled = parse_messages([value] if isinstance(value, dict) else value, column)
        chats.append(_chat(given, sampled, tools, column))
    return chats


def _chat(given: list[Message], sampled: list[Message], tools: Any, column: str) -> Chat:
    chat = Chat(given, sampled, tools)
    if not chat.scored_turns():
        raise ValueError(f"{column!r} has no message with the role 'assistant'")
    return chat
