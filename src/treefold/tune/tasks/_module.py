"""A task in KernelBench's form: one Python file with a PyTorch module as the reference."""

import ast
import symtable
from pathlib import Path, PurePosixPath

from treefold._errors import UserError, summary
from treefold._files import replacing
from treefold.tune.tasks._candidate import Candidate
from treefold.tune.tasks._task import Precision, Task
from treefold.tune.tasks._text import read_text, visible_files

ANSWER = "model_new.py"

_RULES = """\
Write {answer}, which defines `ModelNew`: a faster torch.nn.Module that takes the same constructor
and forward arguments as `Model` below, and gives the same results. Use CUDA or C++ through
torch.utils.cpp_extension.load_inline (called at module level), Triton, or plain PyTorch.

- {precision}
- Keep Model's parameters and buffers under the same names. They get their values after the
  constructor has run, so derive nothing from them there.
- Whatever Model writes is a result too: arguments that it changes in place, and buffers, such as
  batch norm's running statistics. Write them as it does, and leave all other arguments unchanged.
- Batch norm uses the batch's statistics, and dropout is off.
- {gradients}
- {shapes}
- Values are new in every call, of any sign, scale and order, and may be equal. That holds also for
  inputs and weights that start as a constant.
- Integer results may differ from Model's only through ties or rounding.
- Return plain tensors, complete on the current stream.
- Leave PyTorch's settings, timers and the L2 cache's settings alone.
- CUTLASS and CuTe headers are on the include path.
- PyTorch's C++ headers take a minute to compile. To do without them, pass
  `no_implicit_headers=True, is_python_module=False` to load_inline, open the path that it returns
  with ctypes.CDLL, and call `extern "C"` functions with `ctypes.c_void_p(x.data_ptr())`.

```python
{source}
```
"""


_GRADIENTS = {
    False: "No gradient is needed.",
    True: """\
The backward pass is checked and timed together with the forward pass, so wrap kernels in a
  torch.autograd.Function. It gives the gradients of the parameters and of the floating-point
  arguments (only of those with requires_grad, if get_inputs marks any), and must not overwrite the
  gradient that it receives.""",
}
_SHAPES = {
    False: "Shapes are those of get_inputs().",
    True: """\
It must be right on every shape of get_shapes(), and its time is their mean by "weight". Shapes with
  the same constructor arguments share one instance.""",
}


def _declared(tree: ast.Module, path: Path, name: str, example: object, default: object) -> object:
    for node in reversed(tree.body):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(isinstance(target, ast.Name) and target.id == name for target in targets):
            if not (
                isinstance(node.value, ast.Constant) and type(node.value.value) is type(example)
            ):
                form = f'text, as "{example}"' if isinstance(example, str) else "True or False"
                raise UserError(f"{path}, line {node.lineno}: write {name} as {form}.")
            return node.value.value
    return default


class ModuleTask(Task):
    def __init__(self, path: Path, precision: Precision | None) -> None:
        self.path = path.resolve()
        self.name = path.stem
        self.files = (ANSWER,)
        self.parameters = {}
        self.source = read_text(path)
        try:
            tree = ast.parse(self.source, path.name)
            symbols = symtable.symtable(self.source, path.name, "exec").get_symbols()
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{path} is not valid Python: {summary(error)}.") from error
        defined = {s.get_name() for s in symbols if s.is_assigned() or s.is_imported()}
        if missing := [n for n in ("Model", "get_inputs", "get_init_inputs") if n not in defined]:
            raise UserError(f"{path} is not a task: it does not define {', '.join(missing)}.")
        self.has_baseline = "Baseline" in defined
        self.precision = precision or Precision.named(
            _declared(tree, path, "PRECISION", "tf32", "float32")
        )
        self.gradients = bool(_declared(tree, path, "GRADIENTS", True, False))
        self._lists_shapes = "get_shapes" in defined

    def describe(self) -> str:
        return _RULES.format(
            answer=ANSWER,
            precision=self.precision.rule,
            gradients=_GRADIENTS[self.gradients],
            shapes=_SHAPES[self._lists_shapes],
            source=self.source.strip(),
        )

    def start(self) -> Candidate:
        return Candidate(
            {ANSWER: f"{self.source.rstrip()}\n\n\nclass ModelNew(Model):\n    pass\n"}
        )

    def copy_to(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        copy = folder / f"{self.name}.py"
        with replacing(copy) as draft:
            draft.write_text(self.source, encoding="utf-8")
        return copy

    def read_candidate(self, path: Path) -> Candidate:
        if not path.is_dir():
            return Candidate({ANSWER: read_text(path)})
        if not (path / ANSWER).is_file():
            raise UserError(f"{path} holds no {ANSWER}.")
        return Candidate(
            {file.relative_to(path).as_posix(): read_text(file) for file in visible_files(path)}
        )

    def _validate_files(self, names: list[str]) -> None:
        if ANSWER not in names:
            raise UserError(f"The candidate has no {ANSWER}, which must define ModelNew.")
        for name in names:
            parts = name.split("/")
            if "\0" in name or any(p in ("", ".", "..") or len(p.encode()) > 200 for p in parts):
                raise UserError(f"{name!r} is not a file's name inside the candidate's folder.")
            if any(str(parent) in names for parent in PurePosixPath(name).parents):
                raise UserError(f"{name!r} lies under another of the candidate's files.")
