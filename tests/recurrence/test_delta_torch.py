"""The delta rule as a citizen of PyTorch: autograd, autocast, torch.compile and cached plans."""

from functools import partial

import pytest
import torch
from delta_reference import Batch, differentiate
from forests import assert_same_bits, on_each_device, random_runs, star
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import treefold
from treefold import _core
from treefold.recurrence import _delta_ops


@pytest.fixture
def batch(device):
    return Batch(star(40, [20, 30]), device)


def public(batch):
    return partial(treefold.delta_rule, forest=batch.forest)


@pytest.mark.parametrize(
    ("device", "with_states"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
@pytest.mark.usefixtures("deterministic")
def test_opcheck(batch, with_states):
    inputs = batch.placed(batch.inputs(sizes=(20, 12)))
    tensors, lists = [*inputs.values(), None], [batch.table(), None]
    if with_states:
        entering = torch.ones(1, 2, 12, 20, device=batch.device)
        tensors = [*(x[40:].clone() for x in inputs.values()), entering]
        lists = [batch.table(context=40), torch.tensor([3, 19], dtype=torch.int32)]
    others = *lists, None, True, True
    leaves = [None if x is None else x.clone().requires_grad_() for x in tensors]
    out, leaving, saved = _delta_ops.forward(*tensors, *others)
    for op, arguments in [
        (_delta_ops.forward, (*leaves, *others)),
        (_delta_ops.backward, (out, leaving, saved, *tensors, *others)),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


# Inductor takes many seconds, and calls the op in the same way on either device.
@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "inductor"), pytest.param("cuda", "aot_eager", marks=pytest.mark.gpu)],
)
@pytest.mark.usefixtures("deterministic")
def test_one_compiled_graph_serves_every_forest(device, backend):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(treefold.delta_rule, fullgraph=True, dynamic=True, backend=counter)
    for runs in random_runs(0), random_runs(1, count=9), [(-1, 7)]:
        batch = Batch(runs, device)
        inputs = batch.placed(batch.inputs(heads=(2, 4)))
        assert_same_bits(
            differentiate(partial(compiled, forest=batch.forest), inputs),
            differentiate(public(batch), inputs),
        )
    assert counter.frame_count == 1


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.usefixtures("deterministic")
def test_autocast_narrows_neither_g_nor_beta(device, batch, dtype):
    inputs = batch.inputs()
    inputs |= {"g": inputs["g"] / 3, "beta": inputs["beta"] / 3}  # which only float32 holds
    results = differentiate(
        torch.autocast(device, dtype)(public(batch)), batch.placed(inputs, torch.float32)
    )
    expected = differentiate(public(batch), batch.placed(inputs, dtype))
    assert_same_bits(results, expected | {name: expected[name].float() for name in "qkv"})


@on_each_device
@pytest.mark.parametrize("how", ["checkpoint", "offload"])
@pytest.mark.usefixtures("deterministic")
def test_saved_tensor_hooks_plan_nothing_anew(batch, how, monkeypatch):
    made, native = [], _core.Stretches
    monkeypatch.setattr(_core, "Stretches", lambda *args: made.append(args) or native(*args))
    inputs = batch.placed(batch.inputs())

    def hooked(**tensors):
        if how == "checkpoint":
            return checkpoint(public(batch), **tensors, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return public(batch)(**tensors)

    assert_same_bits(differentiate(hooked, inputs), differentiate(public(batch), inputs))
    assert len(made) == 1


@pytest.mark.parametrize("device", ["cpu"])
def test_a_gradient_for_the_leaving_state_alone(batch):
    """The state after a root's first token is beta v k^T."""
    q, k, v, g, beta = batch.inputs().values()
    exits = torch.tensor([0], dtype=torch.int32)
    options = None, batch.table(), exits, None, False, True
    _delta_ops.run(q, k, v.requires_grad_(), g, beta, *options)[1].sum().backward()
    expected = torch.zeros_like(v)
    expected[0] = beta[0, :, None] * k[0].sum()
    torch.testing.assert_close(v.grad, expected)


@pytest.mark.parametrize("device", ["cpu"])
def test_double_backward_is_refused(batch):
    q, *others = batch.inputs().values()
    out = public(batch)(q.requires_grad_(), *others)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match=r"delta_rule .*double backward"):
        dq.sum().backward()


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta"])
def test_forward_mode_is_refused(batch, name):
    inputs = batch.inputs()
    primal = (inputs.pop(name),)
    with pytest.raises(NotImplementedError, match=f"^{name}: .*forward-mode"):
        torch.func.jvp(lambda x: public(batch)(**inputs, **{name: x}), primal, primal)
