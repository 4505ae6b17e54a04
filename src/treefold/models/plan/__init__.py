"""From a caller's batch to the calls of a model that it needs. Data only: nothing here runs one."""

from treefold.models.plan._pieces import Piece
from treefold.models.plan._plan import Plan, folded_plan, padded_plan
from treefold.models.plan._rows import Rows, read_rows

__all__ = ["Piece", "Plan", "Rows", "folded_plan", "padded_plan", "read_rows"]
