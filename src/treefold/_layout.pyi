from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_Shape = list[tuple[int, list[int]]]  # for each axis, a factor and indices into Graph.symbols
_Attribute = int | float | str | list[int] | list[float]

class Tensor:
    name: str
    type: int
    shape: _Shape | None
    constant: bool
    def read(self) -> bytes: ...

class Node:
    name: str
    op: str
    inputs: list[int]
    outputs: list[int]
    attributes: dict[str, _Attribute]
    captures: list[int]
    origin: int
    def __init__(
        self,
        name: str,
        op: str,
        inputs: Sequence[int],
        outputs: Sequence[int],
        attributes: Mapping[str, _Attribute],
        captures: Sequence[int],
        origin: int,
        /,
    ) -> None: ...

class Graph:
    inputs: list[int]
    outputs: list[int]
    symbols: list[str]
    opset: int
    @property
    def tensors(self) -> list[Tensor]: ...
    @property
    def nodes(self) -> list[Node]: ...
    def add_tensor(
        self,
        name: str,
        type: int,
        shape: _Shape | None,
        fetch: Callable[[], NDArray[np.uint8]] | None,
    ) -> int: ...
    def add_node(self, node: Node, /) -> None: ...

_Place = tuple[int | None, int, int]  # axis, bank, offset
_Piece = tuple[int | None, str, str]  # buffer, where, index
_Load = tuple[int, int, int | None, list[_Piece]]  # slot, tensor, spread
_Store = tuple[int, int, int | None]  # slot, buffer, spread
_Step = tuple[str, int | None, list[_Load], list[_Store]]  # work, node
_Schedule = tuple[list[tuple[int, _Place | None]], list[_Step], list[int]]
_Elimination = tuple[int, int, int, int, list[tuple[int, str]]]
_Option = tuple[list[int | None], list[tuple[int, int, int | None]], int]

def make_plans(
    graph: Graph, banks: int, bank_bytes: int, operations: int, /
) -> tuple[_Elimination, _Schedule, _Schedule]: ...
def bank_problem(
    graph: Graph, banks: int, bank_bytes: int, operations: int, /
) -> tuple[list[tuple[list[int], list[_Option]]], list[int]]: ...
def relation_points(
    graph: Graph, node: int, parameters: Mapping[str, int], /
) -> list[tuple[int, int, list[list[int]]]] | None: ...

class Memory:
    def __init__(self, banks: int, bank_bytes: int, /) -> None: ...
    def declare(
        self, shape: Sequence[int], element_bytes: int, place: _Place | None, /
    ) -> None: ...
    def provide(self, buffer: int, elements: NDArray[np.uint8], /) -> None: ...
    def discard(self, buffer: int, /) -> None: ...
    def store(self, buffer: int, spread: int | None, elements: NDArray[np.uint8], /) -> None: ...
    def load(
        self,
        shape: Sequence[int],
        element_bytes: int,
        spread: int | None,
        pieces: Sequence[_Piece],
        into: NDArray[np.uint8],
        /,
    ) -> None: ...
    def traffic(self) -> tuple[int, int, int, int]: ...

class RewriteOptions:
    max_rank: int
    avoid: set[str]
    keep: set[int]
    exact: bool
    symbols: list[int]
    operation_limit: int

class Rewritten:
    graph: Graph
    proofs: int
    unproved: set[int]

class SurveyedCopy:
    node: int
    bytes: int
    blocker: str

class Survey:
    copies: list[SurveyedCopy]
    written_bytes: int
    multiply_adds: int

def rewrite(graph: Graph, options: RewriteOptions, /) -> Rewritten: ...
def survey(
    graph: Graph, symbols: Sequence[int], unproved: set[int], explained: int, /
) -> Survey: ...
