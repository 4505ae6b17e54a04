"""What is built on `treefold.models` uses only the names that it exports."""

import ast
from pathlib import Path

import treefold.models


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_private_name_of_models_is_imported_from_outside():
    models = Path(treefold.models.__file__).parent
    outside = (path for path in models.parent.rglob("*.py") if models not in path.parents)
    names = {name for path in outside for name in imported_names(path)}
    used = {name.removeprefix("treefold.models.") for name in names if "treefold.models" in name}
    assert used
    assert used <= set(treefold.models.__all__)
