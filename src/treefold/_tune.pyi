import enum
from collections.abc import Sequence

class Policy(enum.Enum):
    mcts = 0
    greedy = 1
    random = 2

class Strategy:
    def __init__(self, policy: Policy, exploration: float, repairs: int, seed: int) -> None: ...

class Statistics:
    visits: int
    mean_reward: float
    dead: bool

class Lesson:
    node: int
    gain: float

class Memory:
    siblings: list[int]
    helped: list[Lesson]
    hurt: list[Lesson]
    failed: list[int]

class Tree:
    def add(self, parent: int) -> int: ...
    def succeed(self, node: int, speedup: float) -> None: ...
    def fail(self, node: int) -> None: ...
    def drop(self, node: int) -> None: ...
    def select_parent(self, strategy: Strategy) -> int: ...
    def statistics(self, repairs: int) -> list[Statistics]: ...
    def recall(self, node: int, limit: int) -> Memory: ...

class Grid:
    def __init__(self, axes: Sequence[int]) -> None: ...
    @property
    def untried(self) -> int: ...
    def mark_tried(self, point: Sequence[int]) -> None: ...
    def nearest_untried(self, origin: Sequence[int], seed: int) -> list[int] | None: ...
    def any_untried(self, seed: int) -> list[int] | None: ...

class Hit:
    path: str
    name: str
    line: int
    last_line: int
    score: float
    excerpt: bytes

class CodeIndex:
    def add(self, path: str, text: str) -> None: ...
    def search(self, query: str, limit: int) -> list[Hit]: ...

class SourceLine:
    file: str
    line: int

class Instruction:
    opcode: str
    operands: str
    source: SourceLine
    executed: float
    samples: float

class Kernel:
    name: str
    symbol: str
    short_name: str
    function: str
    metrics: dict[str, float]
    code: list[Instruction]
    counted: bool
    seconds: float
    launches: int

class EventKind(enum.Enum):
    kernel = 0
    copy = 1
    call = 2

class Event:
    def __init__(self, kind: EventKind, *fields: str | float) -> None: ...

class Device:
    def __init__(self, name: str, *limits: int) -> None: ...

class Work:
    def __init__(self, flops: float, bytes: float, precision: str, /) -> None: ...

class Profile:
    kernels: list[Kernel]
    events: list[Event]
    device: Device
    work: Work | None
    def read(self, text: str, rows: list[list[str]]) -> bool: ...
    def finish(self) -> None: ...

class Bound(enum.Enum):
    compute = 0
    memory = 1
    latency = 2
    mixed = 3
    unknown = 4

class Roofline:
    bound: Bound
    measured: bool
    summary: str

class Tool:
    name: str
    summary: str
    needs: list[str]
    bounds: list[Bound]

class Finding:
    title: str
    evidence: list[str]
    source: list[SourceLine]
    advice: str
    gain: float
    estimated: bool

class Report:
    tool: str
    kernel: int | None
    finding: Finding

class Diagnosis:
    rooflines: list[Roofline]
    seconds: float
    summary: str
    def __init__(self, profile: Profile, /) -> None: ...
    def run(self, names: list[str] | None, kernels: list[int] | None) -> list[Report]: ...
    def whole_gain(self, kernel: int, gain: float) -> float: ...

def built_in_tools() -> list[Tool]: ...
