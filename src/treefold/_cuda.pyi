from collections.abc import Sequence
from enum import Enum

from treefold._core import (
    Attention,
    ConvolutionGradients,
    ConvolutionInputs,
    ConvolutionResults,
    DeltaGradients,
    DeltaRule,
    Forest,
    Gradients,
    HeadChunk,
    HeadGradients,
    HeadScores,
    Stretches,
)

CUDA_VERSION: str
ARCHITECTURES: str

class Family(Enum):
    sm80 = ...
    sm90 = ...

class MaskTables:
    def __init__(self, forest: Forest, window: int, two_way: Sequence[tuple[int, int]]) -> None: ...
    @property
    def table_bytes(self) -> int: ...
    def write_tables(self, address: int) -> None: ...

class Pass:
    @property
    def table_bytes(self) -> int: ...
    @property
    def scratch_bytes(self) -> int: ...
    def write_tables(self, address: int) -> None: ...

# `device` holds the addresses of the mask's tables, the pass's tables, scratch and the stream.
class ForwardPass(Pass):
    def __init__(
        self, family: Family, forest: Forest, mask: MaskTables, like: Attention
    ) -> None: ...
    def run(self, attention: Attention, device: tuple[int, int, int, int]) -> None: ...

class BackwardPass(Pass):
    def __init__(
        self, family: Family, forest: Forest, mask: MaskTables, like: Attention, deterministic: bool
    ) -> None: ...
    def run(
        self, attention: Attention, gradients: Gradients, device: tuple[int, int, int, int]
    ) -> None: ...

def head_forward(chunk: HeadChunk, scores: HeadScores, stream: int) -> None: ...
def head_backward(chunk: HeadChunk, gradients: HeadGradients, stream: int) -> None: ...

class ConvolutionPass(Pass):
    def __init__(self, stretches: Stretches, like: ConvolutionInputs, backward: bool) -> None: ...
    def forward(
        self, inputs: ConvolutionInputs, results: ConvolutionResults, tables: int, stream: int
    ) -> None: ...
    def backward(
        self,
        inputs: ConvolutionInputs,
        gradients: ConvolutionGradients,
        tables: int,
        scratch: int,
        stream: int,
    ) -> None: ...

# `device` holds the addresses of the pass's tables, scratch and the stream.
class DeltaPass(Pass):
    def __init__(
        self, family: Family, stretches: Stretches, like: DeltaRule, backward: bool
    ) -> None: ...
    def forward(self, rule: DeltaRule, device: tuple[int, int, int]) -> None: ...
    def backward(
        self,
        rule: DeltaRule,
        gradients: DeltaGradients,
        deterministic: bool,
        device: tuple[int, int, int],
    ) -> None: ...
