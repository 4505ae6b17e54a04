"""The convolution as a citizen of PyTorch, and what it refuses."""

import pytest
import torch
from convolution_reference import Runs, differentiate
from forests import assert_same_bits, on_each_device, random_runs, star
from torch._dynamo.testing import CompileCounterWithBackend

import treefold
from treefold.recurrence import _convolution_ops

RUNS = Runs(star(10, [2, 8]), "cpu")
EXITS = torch.tensor([1, 5], dtype=torch.int32)


def arguments(device="cpu"):
    """Of the op, with a context and exits."""
    x, weight, bias = (tensor.to(device) for tensor in RUNS.inputs().values())
    tensors = {"x": x[10:].bfloat16(), "weight": weight, "bias": bias, "entering": x[None, 7:10]}
    return tensors | {"table": RUNS.table(10), "exits": EXITS, "activation": "silu"}


@on_each_device
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(device, everything):
    given = arguments(device)
    if not everything:
        given |= dict.fromkeys(["bias", "entering", "exits", "activation"])
        given["table"] = Runs(star(4, [3, 3]), "cpu").table()
    tensors, others = [*given.values()][:4], [*given.values()][4:]
    leaves = [None if x is None else x.clone().requires_grad_() for x in tensors]
    out, leaving = _convolution_ops.forward(**given)
    for op, inputs in [
        (torch.ops.treefold.convolution, (*leaves, *others)),
        (torch.ops.treefold.convolution_backward, (out, leaving, *tensors, *others)),
    ]:
        assert set(torch.library.opcheck(op, inputs).values()) == {"SUCCESS"}


@on_each_device
def test_one_compiled_graph_serves_every_forest(device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(treefold.convolve, fullgraph=True, dynamic=True, backend=counter)
    for shape in random_runs(0), random_runs(1, 9), [(-1, 7)]:
        runs = Runs(shape, device)
        inputs, eager = runs.inputs(torch.bfloat16), runs.convolve()
        assert_same_bits(
            differentiate(lambda eager=eager, **x: compiled(**x, **eager.keywords), inputs),
            differentiate(eager, inputs),
        )
    assert counter.frame_count == 1


@on_each_device
def test_autocast_narrows_x_alone(device):
    runs = Runs(star(10, [2, 8]), device)
    inputs = runs.inputs()
    results = differentiate(torch.autocast(device, torch.bfloat16)(runs.convolve()), inputs)
    expected = differentiate(runs.convolve(), inputs | {"x": inputs["x"].bfloat16()})
    assert_same_bits(results, expected | {"x": expected["x"].float()})


def test_other_derivatives_are_refused():
    x, weight, _ = RUNS.inputs().values()
    with pytest.raises(NotImplementedError, match=r"weight: .* forward-mode"):
        torch.func.jvp(lambda weight: RUNS.convolve()(x, weight), (weight,), (weight,))
    out = RUNS.convolve()(x.requires_grad_(), weight)
    (dx,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        dx.sum().backward()


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("x", [1.0], TypeError, "must be a tensor"),
        ("x", torch.ones(20, 24).double(), TypeError, "must be float32, bfloat16 or float16"),
        ("x", torch.ones(1, 20, 24), ValueError, r"must have shape \[tokens, channels\]"),
        ("x", torch.ones(19, 24), ValueError, "has 19 tokens, but the forest has 20"),
        ("weight", None, TypeError, "must be a tensor"),
        ("weight", torch.ones(24, 1, 4), ValueError, r"must have shape \[24, width\]"),
        ("weight", torch.ones(4, 24), ValueError, r"must have shape \[24, width\]"),
        ("weight", torch.ones(24, 0), ValueError, "the width must be from 1 to 8, not 0"),
        ("weight", torch.ones(24, 9), ValueError, "the width must be from 1 to 8, not 9"),
        ("weight", torch.ones(24, 4).int(), TypeError, "must be floating point"),
        ("weight", torch.ones(24, 4, device="meta"), ValueError, "is on meta"),
        ("bias", 0.5, TypeError, "must be a tensor"),
        ("bias", torch.ones(1), ValueError, r"must have shape \[24\]"),
        ("bias", torch.ones(24).int(), TypeError, "must be floating point"),
        ("forest", None, TypeError, "must be a treefold.Forest"),
        ("forest", RUNS.forest.to("meta"), ValueError, "is for meta"),
        ("activation", "gelu", ValueError, "must be None or 'silu'"),
        ("activation", torch.nn.SiLU(), ValueError, "must be None or 'silu'"),
    ],
)
def test_bad_arguments(name, value, error, message):
    with pytest.raises(error, match=f"^{name}: {message}"):
        treefold.convolve(**RUNS.inputs() | {"forest": RUNS.forest, name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("entering", None, ValueError),
        ("entering", torch.ones(1, 4, 24), ValueError),
        ("entering", torch.ones(1, 3, 24).half(), TypeError),
        ("exits", EXITS.flip(0), ValueError),
        ("exits", EXITS + 5, ValueError),
        ("exits", EXITS.long(), TypeError),
        ("d_out", torch.ones(10, 24), TypeError),
        ("d_out", torch.ones(9, 24).bfloat16(), ValueError),
        ("d_leaving", torch.ones(1, 3, 24), ValueError),
    ],
)
def test_bad_arguments_of_the_ops(name, value, error):
    given = arguments()
    with pytest.raises(error, match=f"^{name}: "):
        _convolution_ops.backward(**given | {"d_out": given["x"], "d_leaving": None, name: value})
