"""The head from hidden states to gradients, with every kind of output layer."""

import contextlib
import copy
import itertools
import weakref
from dataclasses import replace

import pytest
import torch
from head_reference import (
    CAPPED,
    PLAIN,
    assert_close,
    exact,
    on_each_device,
    ours,
    random_targets,
    with_gradients,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing._internal.logging_tensor import LoggingTensor

from treefold.head import _kernels
from treefold.head._chunk import Transform
from treefold.head._head import Targets, score_targets

STATES, SIZE, VOCABULARY = 11, 8, 13

# Inside a Sequential, the layer is no longer plain, and has to be called.
each_path = pytest.mark.parametrize("wrap", [lambda x: x, nn.Sequential], ids=["plain", "called"])


def problem(device="cpu", dtype=torch.float32, count=30, bias=True, seed=0):
    torch.manual_seed(seed)
    layer = nn.Linear(SIZE, VOCABULARY, bias).to(device, dtype)
    hidden = (3 * torch.randn(STATES, SIZE)).to(device, dtype).requires_grad_()
    return layer, hidden, random_targets(count, STATES, VOCABULARY)


def both_ways(layer, hidden, targets, transform=PLAIN, rows=3, used=(0, 1)):
    inputs = [x for x in (hidden, *layer.parameters()) if x.requires_grad]
    return (
        with_gradients(ours(layer, hidden, targets, VOCABULARY, transform, rows), inputs, used),
        with_gradients(exact(layer(hidden), targets, transform), inputs, used),
    )


@on_each_device
@each_path
@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    count=st.integers(0, 40),
    rows=st.integers(1, 40),
    bias=st.booleans(),
    transform=st.builds(Transform, st.sampled_from([1, 0.3, 2.5]), st.sampled_from([None, 1.5])),
    used=st.sampled_from([[0], [1], [0, 1]]),
)
def test_values_and_gradients(device, wrap, seed, count, rows, bias, transform, used):
    layer, hidden, targets = problem(device, count=count, bias=bias, seed=seed)
    assert_close(*both_ways(wrap(layer), hidden, targets, transform, rows, used))


@on_each_device
@pytest.mark.parametrize("frozen", [[0], [1], [1, 2], [0, 1], [0, 2]])
def test_only_some_inputs_need_gradients(device, frozen):
    layer, hidden, targets = problem(device)
    for index in frozen:
        (hidden, layer.weight, layer.bias)[index].requires_grad_(False)
    assert_close(*both_ways(layer, hidden, targets))


@on_each_device
@each_path
def test_strided_states_and_weight_and_a_second_backward_pass(device, wrap):
    layer, hidden, targets = problem(device)
    layer.weight.data = layer.weight.data.T.contiguous().T
    columns = hidden.T.contiguous().T
    inputs = [hidden, layer.weight]
    expected = torch.autograd.grad(sum(exact(layer(hidden), targets)).sum(), inputs)
    loss = sum(ours(wrap(layer), columns, targets, VOCABULARY)).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), expected)


def double_the_result(layer, stack):
    layer.register_forward_hook(lambda _, args, logits: 2 * logits)


def double_the_states(layer, stack):
    layer.register_forward_pre_hook(lambda _, args: 2 * args[0])


def double_the_gradient(layer, stack):
    layer.register_full_backward_pre_hook(lambda _, grads: (2 * grads[0],))


def hook_every_module(layer, stack):
    stack.enter_context(nn.modules.module.register_module_forward_hook(lambda _, args, x: 2 * x))


def replace_forward(layer, stack):
    layer.forward = lambda x: nn.Linear.forward(layer, x).tanh()  # which keeps its result


def subclass(layer, stack):
    class Flipped(nn.Linear):
        def forward(self, x):
            return super().forward(x).flip(-1).mT.contiguous().mT

    layer.__class__ = Flipped


def parametrize_the_weight(layer, stack):
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())


@on_each_device
@pytest.mark.parametrize(
    "change",
    [
        double_the_result,
        double_the_states,
        double_the_gradient,
        hook_every_module,
        replace_forward,
        subclass,
        parametrize_the_weight,
    ],
)
def test_a_linear_layer_with_a_change_is_honoured(device, change):
    layer, hidden, targets = problem(device)
    with contextlib.ExitStack() as stack:
        change(layer, stack)
        assert_close(*both_ways(layer, hidden, targets))


@on_each_device
@each_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bits_are_as_good_as_whole_logits(device, wrap, dtype, autocast):
    torch.manual_seed(0)
    stored = torch.float32 if autocast else dtype
    layer = nn.Linear(32, 1001).to(device, stored)
    hidden = (3 * torch.randn(256, 32)).to(device, stored).requires_grad_()
    targets = random_targets(256, 256, 1001, [0.8])
    wide, inputs = copy.deepcopy(layer).double(), [hidden, *layer.parameters()]
    right = with_gradients(exact(wide(hidden.double()), targets), [hidden, *wide.parameters()])
    with torch.autocast(device, dtype, enabled=autocast):
        outputs = ours(wrap(layer), hidden, targets, 1001, rows=128), exact(layer(hidden), targets)
    chunked, whole = (with_gradients(x, inputs) for x in outputs)
    for actual, usual, expected in zip(chunked, whole, right, strict=True):
        assert (actual - expected).norm() < 1.6 * (usual - expected).norm()


@on_each_device
def test_the_weights_gradient_rounds_no_worse_than_autograd_sums_it(device):
    torch.manual_seed(0)
    layer = nn.Linear(32, 101, bias=False).to(device, torch.bfloat16)
    hidden = torch.randn(1024, 32).to(device, torch.bfloat16)
    targets = Targets(torch.arange(1024), torch.randint(101, (1024,)), torch.ones(1024))
    weight = layer.weight.double()
    right = with_gradients(exact(hidden.double() @ weight.T, targets), weight)[-1]
    in_place, summed = (
        with_gradients(ours(project, hidden, targets, 101, rows=128), layer.weight)[-1]
        for project in (layer, nn.Sequential(layer))
    )
    # On a GPU both sum in bfloat16, and which of two equal errors is smaller is luck.
    assert (in_place - right).norm() < (1.05 if device == "cuda" else 1) * (summed - right).norm()


@on_each_device
def test_float64_is_not_rounded_on_the_way(device):
    layer, hidden, targets = problem(device, torch.float64)
    layer.bias.data += 1e6  # which float32 logits could not bear
    layer.bias.data[0] = -torch.inf
    actual, expected = both_ways(layer, hidden, replace(targets, ids=targets.ids.clamp(min=1)))
    assert_close(actual, expected, rtol=1e-6, atol=1e-6)


@on_each_device
@pytest.mark.parametrize("count", [0, 30])
def test_a_device_without_kernels(device, count, monkeypatch):
    monkeypatch.setattr(_kernels, "exist_for", lambda device, dtype: False)
    monkeypatch.delattr(_kernels.FusedChunk, "forward")
    assert_close(*both_ways(*problem(device, count=count), CAPPED))


def test_only_needed_states_and_one_chunk_at_a_time():
    layer, hidden, _ = problem()
    states = torch.tensor([9, 1, 1, 4, 9, 2, 7, 0, 1])
    targets = Targets(states, torch.arange(9), torch.ones(9))
    seen = []

    def project(x):
        assert all(storage() is None for _, storage in seen)
        logits = layer(x)
        seen.append((x.shape[1], weakref.ref(logits.untyped_storage())))
        return logits

    outputs = ours(project, hidden, targets, VOCABULARY, rows=4)
    assert [count for count, _ in seen] == [4, 2]
    sum(outputs).sum().backward()
    assert [count for count, _ in seen] == [4, 2, 2, 4]
    assert all(storage() is None for _, storage in seen)


def test_a_plain_layer_needs_the_gradients_and_one_chunk_of_logits():
    tokens, size, vocabulary, rows = 1024, 128, 4748, 128  # a 32nd of a large model's, each
    layer = nn.Linear(size, vocabulary, bias=False)
    hidden = torch.randn(tokens, size, requires_grad=True)
    targets = Targets(torch.arange(tokens), torch.arange(tokens), torch.ones(tokens))
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        ours(layer, hidden, targets, vocabulary, rows=rows)[0].sum().backward()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    peak = max(itertools.accumulate(event.nbytes() for event in events))
    needed = layer.weight.nbytes + hidden.nbytes + 4 * rows * vocabulary
    assert needed <= peak < 1.07 * needed


@pytest.mark.gpu
@each_path
def test_it_runs_on_the_current_stream_and_never_waits(wrap):
    layer, hidden, targets = problem("cuda")

    def run(states):
        outputs = ours(wrap(layer), states, targets, VOCABULARY)
        return [*outputs, *torch.autograd.grad(sum(outputs).sum(), states)]

    layer.requires_grad_(False)
    expected = run(hidden)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(2 * hidden.detach().clone().requires_grad_())  # leaves other values in its memory
        torch.cuda._sleep(50_000_000)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = run(hidden.detach().clone().requires_grad_())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_close(actual, expected, rtol=0, atol=0)


def test_autograd_is_sound_while_an_error_is_handled():
    layer, hidden, targets = problem()

    def fail(x):
        raise torch.OutOfMemoryError

    try:
        ours(fail, hidden, targets, VOCABULARY)
    except torch.OutOfMemoryError:
        retried = both_ways(layer, hidden, targets)
    assert_close(*retried)


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("states", torch.tensor([0, STATES]), ValueError, "states: must be from 0 to 10, not 11"),
        ("states", torch.tensor([-1, 0]), ValueError, "states: must be from 0 to 10, not -1"),
        ("ids", torch.tensor([0, VOCABULARY]), ValueError, "ids: must be from 0 to 12, not 13"),
        ("ids", torch.tensor([-100, 0]), ValueError, "ids: must be from 0 to 12, not -100"),
        ("ids", torch.tensor([0]), ValueError, "ids: must have one entry a target"),
        ("ids", torch.zeros(2, dtype=torch.int32), TypeError, "ids: must be torch.int64"),
        ("temperature", torch.tensor([1.0, 0.0]), ValueError, "temperature: must be from"),
        ("temperature", torch.tensor([1.0, 1e-40]), ValueError, "temperature: must be from"),
        ("temperature", torch.tensor([torch.nan, 1]), ValueError, "temperature: .* not nan"),
        ("temperature", torch.ones(2, device="meta"), TypeError, "temperature: .* on the CPU"),
        ("hidden", torch.ones(SIZE), ValueError, "hidden: must be"),
        ("vocabulary", 0, ValueError, "vocabulary: must be from 1"),
        ("vocabulary", 99, ValueError, r"logits: must have shape \[2, 99\], not \[2, 13\]"),
        ("transform", Transform(-1.0), ValueError, "transform: "),
        ("transform", Transform(1.0, torch.inf), ValueError, "transform: "),
        ("project", lambda x: x, ValueError, r"logits: must have shape \[2, 13\], not \[2, 8\]"),
        ("project", lambda x: torch.ones(1, 2, 13).long(), TypeError, "logits: must be floating"),
        ("project", lambda x: LoggingTensor(torch.ones(1, 2, 13)), TypeError, "logits: .* plain"),
    ],
)
def test_bad_arguments(name, value, error, message):
    layer, hidden, _ = problem()
    columns = {"states": torch.arange(2), "ids": torch.arange(2), "temperature": torch.ones(2)}
    others = {"project": layer, "hidden": hidden, "vocabulary": VOCABULARY, "transform": PLAIN}
    (columns if name in columns else others)[name] = value
    with pytest.raises(error, match=message):
        score_targets(targets=Targets(**columns), entropy=False, **others)
