import numpy as np
from numpy.typing import NDArray

# See csrc/inspect/.

class Place:
    def __init__(self) -> None: ...
    branch: int
    length: int

class Gap:
    def __init__(self, branch: int, begin: int, end: int) -> None: ...
    branch: int
    begin: int
    end: int
    size: int

class Parting:
    def __init__(self, own: Gap, other: Gap, alike: int) -> None: ...
    own: Gap
    other: Gap
    alike: int

class PrefixTree:
    def __init__(self) -> None: ...
    def extend(self, place: Place, tokens: NDArray[np.int32]) -> Place: ...
    def read(self, branch: int, begin: int, end: int) -> NDArray[np.int32]: ...
    def branches(self) -> list[tuple[int, int, int]]: ...  # parent, begin, end
    def runs(self) -> list[tuple[int, int, int, int]]: ...  # parent, branch, position, length

def find_partings(tree: PrefixTree, least_alike: int) -> list[list[Parting]]: ...
