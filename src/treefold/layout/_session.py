"""Runs a model in ONNX Runtime, with some inner tensors laid open and some nodes cut out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import onnxruntime
from onnx import NodeProto, TypeProto, ValueInfoProto, helper

from treefold._errors import summary
from treefold.layout import _protos
from treefold.layout._model import Model

_NEWEST_IR = 10  # later versions add nothing that a runtime needs, but it may refuse their number

# A tensor's name; or "reads" or "writes", with a node of the original and a slot.
Place = str | tuple[str, int, int]
Values = dict[Place, Any]


class Failure(Exception):
    """ONNX Runtime's errors have no base class of their own."""


class Session:
    def __init__(
        self,
        model: Model,
        watched: Mapping[Place, str],
        cut: Collection[int] = (),
        fed: Mapping[Place, TypeProto] | None = None,
        origins: Sequence[int] | None = None,
    ) -> None:
        """What the `cut` nodes read is watched too, and what they write may be `fed`.

        Nodes past the end of `origins` are left out.
        """
        whole, fed = model.proto, fed or {}
        self._inputs: dict[Place, str] = {name: name for name in _protos.input_names(whole.graph)}
        self._outputs = dict(watched) | {value.name: value.name for value in whole.graph.output}
        proto = type(whole)()
        proto.CopyFrom(whole)
        proto.ir_version = min(proto.ir_version, _NEWEST_IR)
        graph = proto.graph
        if origins is not None:
            del graph.node[len(origins) :]
        for index in reversed(range(len(graph.node))):
            origin = index if origins is None else origins[index]
            if origin in cut:
                self._outputs |= places("reads", origin, graph.node[index])
                for place, name in places("writes", origin, graph.node[index]).items():
                    if place in fed:
                        self._inputs[place] = name
                        graph.input.append(helper.make_value_info(name, fed[place]))
                del graph.node[index]
        there = _protos.given(graph) | {name for node in graph.node for name in node.output}
        self._outputs = {place: name for place, name in self._outputs.items() if name in there}
        self._names = list(dict.fromkeys(self._outputs.values()))
        declared = {value.name: value for value in whole.graph.output}
        graph.ClearField("output")
        graph.output.extend(declared.get(name, ValueInfoProto(name=name)) for name in self._names)
        try:
            self._session = onnxruntime.InferenceSession(
                proto.SerializeToString(),
                _options(model),
                ["CPUExecutionProvider"],
                enable_fallback=False,
            )
        except Exception as error:
            raise Failure(summary(error)) from error

    def run(self, feeds: Mapping[Any, Any]) -> Values:
        if not self._names:
            return {}
        try:
            values = self._session.run(self._names, {n: feeds[p] for p, n in self._inputs.items()})
        except Exception as error:
            raise Failure(summary(error)) from error
        by_name = dict(zip(self._names, values, strict=True))
        return {place: by_name[name] for place, name in self._outputs.items()}


def places(side: str, origin: int, node: NodeProto) -> dict[Place, str]:
    names = node.input if side == "reads" else node.output
    found: dict[Place, str] = {(side, origin, k): name for k, name in enumerate(names) if name}
    if side == "reads":  # a rewritten subgraph may capture fewer tensors, but renames none
        found.update((name, name) for name in _protos.captures(node))
    return found


def _options(model: Model) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    # Its own optimisations have bugs of just the kind that is looked for here.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(model.folder.resolve())
    )
    return options
