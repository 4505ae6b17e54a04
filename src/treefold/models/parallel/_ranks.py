"""What ranks must agree on when each cuts its own batch into pieces."""

import copy
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from treefold.models._model import Model

_FSDP1, _FSDP2 = "FullyShardedDataParallel", "FSDPModule"

# These too communicate in every pass, in ways that the pieces' order has not been fitted to.
_UNSUPPORTED = {
    _FSDP1: "FSDP1",
    "DeepSpeedEngine": "DeepSpeed",
    "DDP": "replicate()",
}

_Value = TypeVar("_Value")


class _StoppedByAnother(RuntimeError):
    """Travels in place of a rank's value, and is raised where it arrives."""


class Ranks:
    """The processes that hold copies (DDP) or shards (FSDP) of a model; perhaps only this one."""

    def __init__(self, model: Model, group: Any = None) -> None:
        self.model = model
        self.ddp = next((m for m in model.modules if isinstance(m, DistributedDataParallel)), None)
        self.shards: list[Any] = [m for m in model.modules if {_FSDP1, _FSDP2} & _class_names(m)]
        self.reduces = self.ddp is not None and self.ddp.require_backward_grad_sync
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: must be a process group, not {type(group).__name__}")
        if group is not None and self.alone:
            raise ValueError("group: is given, but the model is under neither DDP nor FSDP2")

        self._groups: list[Any] = []
        if self.shards:
            self._groups = self._mesh_groups() if group is None else [group]
        elif self.ddp is not None and self.reduces:  # under no_sync, ranks need not call together
            self._groups = [self.ddp.process_group if group is None else group]

    @property
    def alone(self) -> bool:
        return self.ddp is None and not self.shards

    @property
    def talk(self) -> bool:
        return bool(self._groups)

    def in_forward_passes(self) -> "Ranks":
        """Those that meet without a backward pass. Under DDP they do only to copy buffers."""
        ranks, ddp = copy.copy(self), self.ddp
        if ddp is not None and not self.shards:
            meet = ddp.will_sync_module_buffers() and not ddp._join_config.enable
            ranks._groups = self._groups if meet else []
        return ranks

    def including(self, sequence_group: object) -> "Ranks":
        if sequence_group is None or sequence_group in self._groups:
            return self
        if not isinstance(sequence_group, dist.ProcessGroup):
            kind = type(sequence_group).__name__
            raise TypeError(f"sequence_group: must be a process group, not {kind}")
        ranks = copy.copy(self)
        ranks._groups = [*self._groups, sequence_group]
        return ranks

    def check_backward(self) -> None:
        for module in self.model.modules:
            for name in _class_names(module) & _UNSUPPORTED.keys():
                raise ValueError(f"model: backward takes DDP and FSDP2, not {_UNSUPPORTED[name]}")
        if self.ddp is not None and (self.ddp.static_graph or self.ddp._use_python_reducer):
            raise ValueError("model: backward needs DDP without static_graph or the Python reducer")

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value. Raises if one has failed instead, inside `failing_together`."""
        values = self._exchange(value)
        for other in values:
            if isinstance(other, _StoppedByAnother):
                self.reshard()
                raise other
        return values

    def check_in(self) -> None:
        """Comes before what would wait for a rank that has failed."""
        self.gather(None)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception on one rank becomes one on all, where they would otherwise wait for it.

        They hear of it at their next `gather`, or at the end. It cannot be nested.
        """
        try:
            yield
        except _StoppedByAnother:
            raise
        except BaseException as error:
            if self._groups and isinstance(error, Exception):
                cause = f"rank {dist.get_rank()} failed with {type(error).__name__}: {error}"
                self._exchange(_StoppedByAnother(f"treefold stops on every rank, since {cause}"))
            self.reshard()
            raise
        self.check_in()

    def accumulating(self) -> AbstractContextManager[Any]:
        """Where DDP leaves gradients unreduced. FSDP2 reduces each pass's, to keep them sharded."""
        return nullcontext() if self.ddp is None else self.ddp.no_sync()

    def keep_buffers(self) -> None:
        """DDP would copy them in the next pass, which other ranks may not have."""
        if self.ddp is not None:
            self.ddp.require_forward_param_sync = False

    def reduce_in_backward_of(self, outputs: list[Tensor]) -> None:
        """DDP decides this in the forward pass, but the last backward pass may be the first's."""
        if self.ddp is not None and self.reduces:
            self.ddp.require_forward_param_sync = True
            self.ddp.reducer.prepare_for_backward(
                outputs if self.ddp.find_unused_parameters else []
            )

    def reshard(self) -> None:
        """A forward pass without its backward pass leaves some parameters whole."""
        for module in self.shards:
            if _FSDP2 in _class_names(module):
                module.reshard()

    def _exchange(self, value: _Value) -> list[_Value]:
        values = [value]
        for group in self._groups:
            values = gather(values, group, self.model.device)
        return values

    def _mesh_groups(self) -> list[Any]:
        if _FSDP1 in _class_names(root := self.shards[0]):
            replicas = getattr(root, "_inter_node_pg", None)  # of hybrid sharding
            return [root.process_group] if replicas is None else [root.process_group, replicas]
        self.reshard()
        meshes = (getattr(p, "device_mesh", None) for p in self.model.outermost.parameters())
        return list(max(filter(None, meshes), key=lambda mesh: mesh.size()).get_all_groups())


def gather(values: list[_Value], group: dist.ProcessGroup, device: torch.device) -> list[_Value]:
    """The values of all ranks of the group, end to end."""
    lists: list[Any] = [None] * group.size()
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(lists, values, group)
    return [value for part in lists for value in part]


def _class_names(module: object) -> set[str]:
    return _names_of(type(module).__mro__)


@functools.lru_cache(1024)  # asked of every module at each call
def _names_of(classes: tuple[type, ...]) -> set[str]:
    return {base.__name__ for base in classes}
