"""The rows of ncu's CSV, from amid whatever else ncu and the program printed."""

import csv
import re

_HEADER = re.compile(r"^.*(?:Kernel Name|Function Name|Address).*$", re.MULTILINE)
_HEADINGS = {"Kernel Name", "Function Name", "Address"}


def _cells(line: str, separator: str) -> list[str]:
    """One line at a time: a stray quote in a program's output must not swallow the rows below."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:  # no row of ncu's is so long, or holds control characters
        return []


def _separator(text: str) -> str | None:
    for header in _HEADER.finditer(text):
        for separator in ",;\t":
            cells = [cell.strip() for cell in _cells(header[0], separator)]
            if len(cells) > 1 and _HEADINGS.intersection(cells):
                return separator
    return None


def rows_of(text: str) -> list[list[str]]:
    """A row for each line, or none if the text has no header of ncu's."""
    if not (separator := _separator(text)):
        return []
    return [[cell.strip() for cell in _cells(line, separator)] for line in text.split("\n")]


def check_whole(text: str) -> None:
    """For new files only: a stored profile must open, even if it holds such a text."""
    if separator := _separator(text):
        lines = text.rstrip().split("\n")
        last = _cells(f"{lines[-1]}\n", separator)
        if len(last) > 1 and last[-1].endswith("\n"):  # only a quote keeps a line's end in a cell
            raise ValueError(f"line {len(lines)} is cut short, inside a quote")
