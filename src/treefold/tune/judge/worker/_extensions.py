"""Sends torch.utils.cpp_extension's builds through a cache that is keyed by their content."""

import contextlib
import functools
import hashlib
import inspect
import json
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.utils import cpp_extension

from treefold.tune.judge._bench import compiler_errors
from treefold.tune.judge._cache import fill_once
from treefold.tune.judge._messages import BUILD_LOG, Setup
from treefold.tune.judge._verdict import Failure, Outcome
from treefold.tune.judge.worker._models import candidate_class, constructor_arguments, import_file
from treefold.tune.tasks._text import visible_files

_FOR_DIAGNOSIS = ["-lineinfo", "-Xptxas=-v"]


@contextlib.contextmanager
def _printing_to(log: Path) -> Iterator[None]:
    saved = os.dup(1)
    with log.open("wb") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _key(options: dict[str, Any], files: list[Path], cuda: bool, home: Path) -> str:
    """Holds nothing that differs between two machines with the same PyTorch and Python."""
    beside = [path for path in visible_files(home) if path.suffix != ".py"]
    parts = [
        json.dumps(options, sort_keys=True, default=str).replace(str(home), ""),
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in (*beside, *files)],
        [str(torch.__version__), sysconfig.get_config_var("SOABI")],
        cuda and os.environ.get("TORCH_CUDA_ARCH_LIST"),
    ]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def _compile(load: Callable[..., Any], options: dict[str, Any], folder: Path) -> None:
    flags = [*(options.get("extra_cuda_cflags") or []), *_FOR_DIAGNOSIS]
    ours = {"extra_cuda_cflags": flags, "build_directory": str(folder), "verbose": True}
    # The library is not loaded yet: that may need a driver, and a build must not.
    unloaded = mock.patch.object(cpp_extension, "_import_module_from_library")
    try:
        with _printing_to(folder / BUILD_LOG), unloaded:
            load(**{**options, **ours})
    except (RuntimeError, OSError, ValueError) as error:
        log = compiler_errors((folder / BUILD_LOG).read_text("utf-8", "replace"))
        raise Failure(
            Outcome.does_not_compile, f"{error}\n{log.replace(f'{folder}/', '')}"
        ) from None
    for path in folder.glob("*.o"):
        path.unlink()


def use_cache(setup: Setup) -> list[Path]:
    """Gives a list, which gains the folder of every extension that this process loads."""
    folders: list[Path] = []
    home = setup.candidate or setup.task.parent

    def cached(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def load_cached(*arguments: Any, **keywords: Any) -> Any:
            options = dict(inspect.signature(load).bind(*arguments, **keywords).arguments)
            for ours in ("verbose", "build_directory"):
                options.pop(ours, None)
            sources = options.get("sources", [])
            files = [
                Path(source) for source in ([sources] if isinstance(sources, str) else sources)
            ]
            cuda = bool(options.get("cuda_sources")) or any(f.suffix == ".cu" for f in files)
            if cuda and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
                message = "It holds CUDA code, but there is no GPU, and no architecture was named."
                raise Failure(Outcome.does_not_compile, message)
            folder = setup.cache / "extensions" / _key(options, files, cuda, home)
            fill_once(folder, lambda: _compile(load, options, folder))
            folders.append(folder)
            (library,) = folder.glob("*.so")
            is_module = options.get("is_python_module", True)
            return cpp_extension._import_module_from_library(library.stem, str(folder), is_module)

        return load_cached

    cpp_extension.load_inline = cached(cpp_extension.load_inline)
    cpp_extension.load = cached(cpp_extension.load)
    return folders


class Builder:
    def import_task(self, setup: Setup) -> None:
        """Raises only errors that would recur on the machine with the GPU."""
        use_cache(setup)
        try:
            import_file(setup.task)
        except (ImportError, OSError):
            pass
        except Exception as error:
            if isinstance(error, NameError) or not re.search(r"CUDA|GPU|driver", str(error)):
                raise

    def build(self, setup: Setup) -> list[Path]:
        """Imports and constructs a candidate as far as that goes without a device."""
        assert setup.candidate
        folders = use_cache(setup)
        real: Callable[..., Any] = cpp_extension._import_module_from_library

        def load_if_possible(name: str, folder: str, is_module: bool) -> Any:
            try:
                return real(name, folder, is_module)
            except (ImportError, OSError):  # it needs the driver; go on to the next extension
                return mock.MagicMock() if is_module else str(Path(folder, f"{name}.so"))

        cpp_extension._import_module_from_library = load_if_possible
        try:
            kind = candidate_class(setup.candidate)
            with torch.device("meta"):
                kind(*constructor_arguments(import_file(setup.task), 0))
        except Failure as failure:
            if failure.outcome is Outcome.does_not_compile:
                raise
        except Exception:
            pass  # if the missing device is not the cause, the runner meets it again and reports it
        return list(dict.fromkeys(folders))
