"""Proposes the points of a task's declared grid of parameters."""

from treefold import _tune
from treefold._errors import UserError
from treefold.tune.search._run import Run
from treefold.tune.search._settings import Policy, Settings
from treefold.tune.search._state import ROOT, Node
from treefold.tune.search._steps import strategy, submit
from treefold.tune.tasks import Candidate, Task, Value, spelled


def axes_of(task: Task) -> dict[str, list[Value]]:
    """Numbers are put in order, so that neighbours on an axis are alike."""
    return {
        name: list(values) if any(isinstance(v, str) for v in values) else sorted(values)
        for name, values in task.parameters.items()
    }


def choose_point(
    tree: _tune.Tree, grid: _tune.Grid, points: dict[int, list[int]], settings: Settings
) -> tuple[int, list[int]] | None:
    """A parent and the untried point nearest to it. Random search takes any point."""
    if settings.search is Policy.random:
        parent, point = ROOT, grid.any_untried(settings.seed)
    else:
        parent = tree.select_parent(strategy(settings, repairs=0))  # a point cannot be repaired
        point = grid.nearest_untried(points[parent], settings.seed)
    return None if point is None else (parent, point)


def submit_points(run: Run, count: int) -> list[Node]:
    """Fewer than `count` if the grid or the budget runs out."""
    axes = axes_of(run.task)
    if not axes:
        raise UserError(f"the task {run.name} declares no [parameters], so it has no grid.")
    try:
        grid = _tune.Grid([len(values) for values in axes.values()])
    except ValueError as error:
        raise UserError(f"cannot search the task's parameters: {error}.") from error
    nodes: list[Node] = []
    with run.exclusive() as state:
        points = {node.number: _point_of(run, axes, node) for node in state.nodes if node.candidate}
        for point in points.values():
            grid.mark_tried(point)
        for node in [node for node in state.nodes if node.is_open]:  # as a kill may leave one
            run.record("dropped", node=node.number, reason="the grid took over")
        while len(nodes) < count and not state.exhausted():
            if (choice := choose_point(state.tree, grid, points, state.settings)) is None:
                break
            parent, point = choice
            chosen = {name: axes[name][index] for name, index in zip(axes, point, strict=True)}
            note = " ".join(f"{name}={spelled(value)}" for name, value in chosen.items())
            nodes.append(submit(run, Candidate({}, chosen), note, "grid", parent=parent))
            points[nodes[-1].number] = point
            grid.mark_tried(point)
    return nodes


def _point_of(run: Run, axes: dict[str, list[Value]], node: Node) -> list[int]:
    chosen = run.whole(node.candidate).parameters
    return [values.index(chosen[name]) for name, values in axes.items()]
