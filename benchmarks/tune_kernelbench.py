"""Looks for false rejections: judges each KernelBench task's own code, shrunk, on the CPU.

python benchmarks/tune_kernelbench.py KernelBench/level[123]/*.py
python benchmarks/tune_kernelbench.py --float64 KernelBench/level[12]/*.py

With --float64 the candidate computes in float64, so that it is right but rounds in another way.
"""

import argparse
import ast
import collections
import math
import resource
import tempfile
import time
from pathlib import Path

from treefold._errors import UserError
from treefold.tune.judge import Judge, Settings
from treefold.tune.tasks import Candidate, load_task

# How much of a size's logarithm above 8 is cut, and the largest batch. The first that runs is used.
STEPS = ((2 / 3, 4), (1 / 2, 4), (1 / 4, 2), (0, 1))
MEMORY = 6 * 2**30

IN_FLOAT64 = """
import copy

class ModelNew(Model):
    def forward(self, *arguments):
        wide = copy.deepcopy(self).double()
        result = Model.forward(wide, *(_cast(x, torch.float64) for x in arguments))
        for own, written in zip(self.buffers(), wide.buffers()):
            own.copy_(written)
        return _cast(result, torch.float32)

def _cast(x, dtype):
    return x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x
"""


class Shrinker(ast.NodeTransformer):
    """Halves whole numbers, so that equal sizes stay equal and most divisors stay divisors."""

    def __init__(self, cut, batch):
        self.cut, self.batch = cut, batch

    def visit(self, node):
        is_literal = not any(isinstance(part, ast.Name) for part in ast.walk(node))
        if isinstance(node, ast.Constant | ast.BinOp) and is_literal:
            size = eval(ast.unparse(node))
            if type(size) is int:
                halvings = math.ceil(self.cut * math.log2(size / 8)) if size > 8 else 0
                return ast.Constant(size >> halvings)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "batch_size":
            node.value = ast.parse(f"min({ast.unparse(node.value)}, {self.batch})").body[0].value
            return node
        return self.generic_visit(node)


def shrunk(source, cut, batch):
    tree = ast.parse(source)
    for node in tree.body:
        if isinstance(node, ast.Assign) or getattr(node, "name", "").startswith("get_"):
            Shrinker(cut, batch).visit(node)
    return ast.unparse(tree) + "\n"


def judged(judge, path, folder, in_float64):
    """The outcome, and the notes or the cause. A constant result is confirmed at the next size."""
    constant = None
    for step in STEPS:
        source = shrunk(path.read_text(encoding="utf-8"), *step)
        (folder / path.name).write_text(source, encoding="utf-8")
        task = load_task(folder / path.name)
        candidate = Candidate({"model_new.py": source + IN_FLOAT64}) if in_float64 else task.start()
        try:
            ((_, verdict),) = judge.judge(task, [candidate])
        except UserError as error:
            result = "not judged", str(error).strip().splitlines()[-1]
            continue
        notes = [note for note in verdict.notes if "only calls PyTorch" not in note]
        result = verdict.outcome.value, " ".join([verdict.message, *notes]).strip()
        if constant or in_float64 or "is the same" not in result[1]:
            return result
        constant = result
    return constant or result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", type=Path, nargs="+")
    parser.add_argument("--float64", action="store_true")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    counts = collections.Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        Judge(Settings("cpu", Path(folder, "cache"), run_seconds=600)) as judge,
    ):
        for path in options.tasks:
            start = time.monotonic()
            outcome, words = judged(judge, path, Path(folder), options.float64)
            counts[outcome] += 1
            seconds = f"{time.monotonic() - start:.0f} s"
            print(f"{path.parent.name}/{path.stem}", outcome, seconds, words, sep="\t", flush=True)
    print(", ".join(f"{outcome}: {count}" for outcome, count in counts.most_common()))


if __name__ == "__main__":
    main()
