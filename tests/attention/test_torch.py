"""Attention as a citizen of PyTorch: autograd, autocast, torch.compile and cached plans."""

import gc
import weakref

import pytest
import torch
from attention_reference import (
    Batch,
    assert_same_bits,
    converted,
    differentiate,
    group,
    on_each_device,
    random_sequences,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import treefold
from treefold import _core
from treefold._operators.plans import look_up
from treefold.dualkv import flash_attn_dualkv_varlen_func


@pytest.fixture
def batch(device):
    return Batch(group(40, [20, 30]), device)


@pytest.fixture
def forests_made(monkeypatch):
    made = []
    native = _core.Forest
    monkeypatch.setattr(_core, "Forest", lambda *table: made.append(table) or native(*table))
    return made


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("device", "everything"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
def test_opcheck(batch, everything):
    q, k, v, sinks = batch.inputs(torch.bfloat16, value_size=32, sinks=True).values()
    table = batch.forest._table.clone()
    tensors, options = [q, k, v, None, None, None], [table, None, None, None, True]
    if everything:
        table[1] = 40
        tensors, options = (
            [q[40:], k[40:], v[40:], k[:40], v[:40], sinks],
            [table, 0.1, 9, 5.0, True],
        )
    leaves = [None if x is None else x.clone().requires_grad_() for x in tensors]
    out, lse = torch.ops.treefold.attention(*tensors, *options)
    for op, arguments in [
        (torch.ops.treefold.attention, (*leaves, *options)),
        (
            torch.ops.treefold.attention_backward,
            (torch.ones_like(out), out, lse, *tensors, *options),
        ),
    ]:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def layer(q, k, v, sinks, forest):
    options = {"scale": 0.1, "window": 50, "softcap": 20.0, "deterministic": True}
    return treefold.attention(q, k, v, forest, sinks=sinks, **options)


def assert_compiled_matches(compiled, batch):
    inputs = batch.inputs(torch.bfloat16, sinks=True)
    assert_same_bits(
        differentiate(lambda **tensors: compiled(**tensors, forest=batch.forest), inputs),
        differentiate(lambda **tensors: layer(**tensors, forest=batch.forest), inputs),
    )


@on_each_device
@pytest.mark.usefixtures("fresh_compiler")
def test_one_compiled_graph_serves_every_forest(device):
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for sequences in random_sequences(0, 200), random_sequences(1, 300), [[1] * 7]:
        assert_compiled_matches(compiled, Batch(sequences, device))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
def test_a_static_graph_serves_every_forest_of_its_length():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for responses in [20, 40], [40, 20], [10] * 6, [60]:
        assert_compiled_matches(compiled, Batch(group(30, responses), "cpu"))
    assert counter.frame_count == 1


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("device", ["cpu"])
def test_compiled_code_under_autocast_and_with_a_wrong_forest(batch):
    compiled = torch.compile(treefold.attention, fullgraph=True, backend="aot_eager")
    inputs = batch.inputs(torch.float32)
    with torch.autocast("cpu"):
        assert torch.equal(compiled(**inputs, forest=batch.forest), batch.attention()(**inputs))
        with pytest.raises(ValueError, match="q: has 90 tokens, but the forest has 3"):
            compiled(**inputs, forest=treefold.pack([[1, 2], [1, 3]]).forest)


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("device", ["cpu"])
def test_dualkv_in_compiled_code(batch):
    def function(q, k, v, offsets):
        tensors = q[40:], k[:40], v[:40], k[40:], v[40:]
        return flash_attn_dualkv_varlen_func(*tensors, offsets, offsets, 30, 40, 30, causal=True)

    compiled = torch.compile(function, backend="aot_eager")
    inputs = batch.inputs(torch.float32)
    for middle in 20, 30:
        offsets = torch.tensor([0, middle, 50])
        assert torch.equal(compiled(**inputs, offsets=offsets), function(**inputs, offsets=offsets))


@on_each_device
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, batch, dtype):
    inputs = batch.inputs(torch.float32)
    inputs["v"] = inputs["v"].to(dtype)  # as after a rotary embedding that widens q and k alone
    attention = batch.attention(deterministic=True)
    results = differentiate(torch.autocast(device, dtype)(attention), inputs)
    assert [result.dtype for result in results.values()] == [dtype, *[torch.float32] * 2, dtype]
    assert_same_bits(converted(results, dtype), differentiate(attention, converted(inputs, dtype)))
    with torch.autocast(device, dtype), pytest.raises(TypeError, match="float64"):
        attention(**converted(inputs, torch.float64))


@on_each_device
def test_double_backward_is_refused(batch):
    q, k, v = batch.inputs(torch.bfloat16).values()
    out = treefold.attention(q.requires_grad_(), k, v, batch.forest)
    (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        dq.sum().backward()


@pytest.mark.parametrize("device", ["cpu"])
def test_forward_mode_is_refused(batch):
    q, k, v = batch.inputs(torch.float32).values()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda q: treefold.attention(q, k, v, batch.forest), (q,), (q,))


@on_each_device
@pytest.mark.parametrize("how", ["checkpoint", "offload"])
def test_saved_tensor_hooks_plan_nothing_anew(batch, how, forests_made):
    inputs = batch.inputs(torch.bfloat16)
    attention = batch.attention(deterministic=True)

    def hooked(**tensors):
        if how == "checkpoint":
            return checkpoint(attention, **tensors, use_reentrant=False)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return attention(**tensors)

    assert_same_bits(differentiate(hooked, inputs), differentiate(attention, inputs))
    assert len(forests_made) == 1


@on_each_device
def test_plans_live_as_long_as_the_table(batch, forests_made):
    class Marker:
        pass

    q, k, v = batch.inputs(torch.bfloat16).values()
    out = treefold.attention(q.requires_grad_(), k, v, batch.forest)
    plans = look_up(batch.forest._table).plans
    marker = weakref.ref(plans.setdefault("marker", Marker()))
    del plans, batch.forest
    gc.collect()
    out.sum().backward()
    assert len(forests_made) == 1
    del out
    assert marker() is None


@pytest.mark.parametrize("device", ["cpu"])
def test_a_cloned_or_rewritten_table_is_planned_anew(batch):
    inputs = batch.inputs(torch.float32)
    table = batch.forest._table.clone()
    forest = treefold.Forest(table, "cpu")
    assert torch.equal(treefold.attention(**inputs, forest=forest), batch.attention()(**inputs))
    other = Batch(group(10, [50, 30]), "cpu")
    table.numpy()[:] = other.forest._table.numpy()
    assert torch.equal(treefold.attention(**inputs, forest=forest), other.attention()(**inputs))


def test_a_forest_from_inference_mode_serves_training():
    with torch.inference_mode():
        batch = Batch(group(40, [20, 30]), "cpu")
        out = batch.attention()(**batch.inputs(torch.float32))
    assert torch.equal(differentiate(batch.attention(), batch.inputs(torch.float32))["out"], out)
