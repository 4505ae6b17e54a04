from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Int32: TypeAlias = NDArray[np.int32]
_Int64: TypeAlias = NDArray[np.int64]
# Packed ids, positions, the forest's table, and each sequence's run and length.
_Packing: TypeAlias = tuple[_Int64, _Int64, _Int32, _Int32, _Int32]

class Forest:
    def __init__(self, table_address: int, table_length: int) -> None: ...
    @property
    def tokens(self) -> int: ...
    @property
    def context(self) -> int: ...

def pack_rows(
    rows: list[object], read_other: Callable[[object, int], _Int64], argument: str
) -> _Packing: ...
def pack_padded(ids: _Int64, mask: NDArray[np.uint8] | None, argument: str) -> _Packing: ...
def packed_index(forest: Forest, runs: _Int32, lengths: _Int32) -> _Int64: ...

# A piece's depth, table, tokens, path and rows; see csrc/forest/pieces.h.
_Piece: TypeAlias = tuple[int, _Int32, _Int64, _Int64, _Int64]

def cut_into_pieces(
    forest: Forest, last_tokens: _Int32, max_tokens: int, whole: _Int32
) -> list[_Piece]: ...
def merge_depths(ranks: list[list[int]]) -> list[int]: ...

class SplitOptions:
    def __init__(
        self, max_tokens: int | None, ranks: int, micro_batches: int | None, equal_rows: bool
    ) -> None: ...

def split_rows(
    rows: list[object], read_other: Callable[[object, int], _Int64], options: SplitOptions
) -> list[list[list[int]]]: ...
def split_padded(
    ids: _Int64, mask: NDArray[np.uint8] | None, options: SplitOptions
) -> list[list[list[int]]]: ...

# A tensor's address, token stride and head stride.
_View: TypeAlias = tuple[int, int, int]
_KeysValues: TypeAlias = tuple[_View, _View, _View, _View]

class DType(Enum):
    FLOAT32 = ...
    BFLOAT16 = ...
    FLOAT16 = ...

class Attention:
    def __init__(
        self,
        dtype: DType,
        heads: tuple[int, int, int, int],
        scale: float,
        softcap: float,
        sinks: int,
        q: _View,
        kv: _KeysValues,
        out: _View,
        lse: int,
    ) -> None: ...

class Gradients:
    def __init__(self, out: _View, q: _View, kv: _KeysValues, sinks: int) -> None: ...

class InstructionSet(Enum):
    BASELINE = ...
    AVX2 = ...
    AVX512 = ...

def instruction_sets() -> list[InstructionSet]: ...

class CpuForward:
    def __init__(self, forest: Forest, window: int, two_way: Sequence[tuple[int, int]]) -> None: ...
    def run(self, attention: Attention, instruction_set: InstructionSet, threads: int) -> None: ...

class CpuBackward:
    def __init__(self, forest: Forest, window: int, two_way: Sequence[tuple[int, int]]) -> None: ...
    def run(
        self,
        attention: Attention,
        gradients: Gradients,
        instruction_set: InstructionSet,
        threads: int,
    ) -> None: ...

class HeadChunk:
    def __init__(
        self,
        dtype: DType,
        rows: int,
        vocabulary: int,
        stride: int,
        logits: int,
        scale: float,
        cap: float,
        temperature: int,
        first_target: int,
        ids: int,
        distributions: int,
        target_values: int,
    ) -> None: ...

class HeadScores:
    def __init__(self, logprobs: int, entropy: int) -> None: ...

class HeadGradients:
    def __init__(self, scores: HeadScores, logits: int) -> None: ...

def head_forward(
    chunk: HeadChunk, scores: HeadScores, instruction_set: InstructionSet, threads: int
) -> None: ...
def head_backward(
    chunk: HeadChunk, gradients: HeadGradients, instruction_set: InstructionSet, threads: int
) -> None: ...

class Stretches:
    def __init__(self, forest: Forest, exits: list[int]) -> None: ...
    @property
    def entries(self) -> list[int]: ...
    @property
    def exits(self) -> int: ...
    @property
    def forks(self) -> int: ...

MAX_CONVOLUTION_WIDTH: int

class ConvolutionInputs:
    def __init__(
        self,
        dtype: DType,
        channels: int,
        width: int,
        silu: bool,
        x: int,
        x_stride: int,
        taps: int,
        entering: int,
    ) -> None: ...

class ConvolutionResults:
    def __init__(self, out: int, leaving: int) -> None: ...

class ConvolutionGradients:
    def __init__(
        self, out: int, out_stride: int, leaving: int, x: int, taps: int, entering: int
    ) -> None: ...

class CpuConvolution:
    def __init__(self, stretches: Stretches, width: int) -> None: ...
    def forward(
        self,
        inputs: ConvolutionInputs,
        results: ConvolutionResults,
        instruction_set: InstructionSet,
        threads: int,
    ) -> None: ...
    def backward(
        self,
        inputs: ConvolutionInputs,
        gradients: ConvolutionGradients,
        instruction_set: InstructionSet,
        threads: int,
    ) -> None: ...

class DeltaRule:
    def __init__(
        self,
        dtype: DType,
        heads: tuple[int, int, int, int],
        scale: float,
        normalize: bool,
        correct: bool,
        tensors: tuple[_View, _View, _View, _View],
        g: int,
        beta: int,
        forks: int,
        saved: int,
    ) -> None: ...

class DeltaGradients:
    def __init__(
        self, tensors: tuple[_View, _View, _View, _View], g: int, beta: int, forks: int
    ) -> None: ...

def delta_forward(
    stretches: Stretches, rule: DeltaRule, instruction_set: InstructionSet, threads: int
) -> None: ...
def delta_backward(
    stretches: Stretches,
    rule: DeltaRule,
    gradients: DeltaGradients,
    instruction_set: InstructionSet,
    threads: int,
) -> None: ...
