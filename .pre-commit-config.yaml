# The quick linters of scripts/lint. They come from .venv, so their versions are pyproject.toml's.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(h|cpp|cu|cuh)$
