"""HTML pages from templates, in which every value is escaped."""

from pathlib import Path

import jinja2

from treefold._errors import UserError
from treefold._files import replacing


def write_page(template: Path, path: Path, /, **values: object) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.from_string(template.read_text("utf-8")).render(values)
    try:
        with replacing(path.absolute()) as draft:
            draft.write_text(page, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error
