"""Mistakes that end a command with one message."""


class UserError(Exception):
    """A fault in the user's input. The message names the cause and, if there is one, the cure."""


def summary(error: BaseException) -> str:
    """A library's error as one short line."""
    text = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
