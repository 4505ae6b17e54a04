"""A model is as it was after the probe, after an interrupt, and beside another thread."""

import copy
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from tiny_models import assert_same_gradients, build, gradients, pad, rollouts, row_by_row, weighted
from torch import nn
from torch.distributed.fsdp import fully_shard

import treefold
from treefold.models import Model, checks

ROWS = [[5] * 6 + [n] * 4 for n in (6, 7)]


def snapshot(model):
    owners = model.config, *model.modules()
    attributes = [
        {name: copy.copy(x) if isinstance(x, dict | list) else x for name, x in vars(owner).items()}
        for owner in owners
    ]
    process = (
        torch.is_grad_enabled(),
        torch.is_autocast_cache_enabled(),
        torch._dynamo.eval_frame._stance.stance,
        torch._C._len_torch_function_stack(),
    )
    return attributes, process


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.seen = 0, []
        self.register_buffer("total", torch.zeros(32))

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.shape)
        self.total += x.sum((0, 1))
        self.latest = x
        return x


def test_probe_leaves_buffers_and_observers():
    model = build("llama")
    layer = model.model.layers[0]
    layer.mlp = nn.Sequential(layer.mlp, Counting(), torch.ao.quantization.FakeQuantize())
    before, values = snapshot(model), copy.deepcopy(model.state_dict())
    assert "mixes tokens" in checks.verdict(Model(model)).obstacle.cause
    assert snapshot(model) == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


def interrupted(function, at):
    """Raises at the line of that number among those that change or restore; returns their count."""
    count = 0
    files = ("_undo.py", "_overrides.py", "_readout.py", "_call.py", "_walk.py", "_undisturbed.py")
    seen = set()

    def on_line(frame, event, _):
        nonlocal count
        caller = frame.f_back
        place = frame.f_code, frame.f_lineno, caller.f_code, caller.f_lineno
        if event == "line" and place not in seen:
            seen.add(place)
            count += 1
            if count == at:
                raise KeyboardInterrupt
        return on_line

    def on_call(frame, *_):
        name = frame.f_code.co_filename
        return on_line if name.endswith(files) and "treefold" in name else None

    sys.settrace(on_call)
    try:
        function()
    finally:
        sys.settrace(None)
    return count


def test_interrupt_at_any_point(monkeypatch):
    monkeypatch.setenv("TREEFOLD_SPOT_CHECK", "0")
    model = build("llama", num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})

    def update():
        checks.history(Model(model)).verdicts.clear()
        treefold.backward(model, lambda scores, _: scores.logprobs.sum(), ROWS, max_tokens=6)

    lines, before = interrupted(update, 0), snapshot(model)
    for line in random.Random(0).sample(range(1, lines + 1), 40):
        with pytest.raises(KeyboardInterrupt) as held:  # as a notebook holds its traceback
            interrupted(update, line)
        assert snapshot(model) == before, held.traceback


def test_plain_forward_beside_a_folded_one_on_the_same_config():
    model = build("llama")
    other = type(model)(model.config).eval()
    ids = torch.tensor(ROWS)
    expected, meanwhile = other(ids).logits, []

    def run_the_other(*_):
        thread = threading.Thread(target=lambda: meanwhile.append(other(ids).logits))
        thread.start()
        thread.join()
        meanwhile.append(expected)

    model.model.layers[1].register_forward_pre_hook(run_the_other)
    treefold.score(model, ROWS, strict=True)
    assert meanwhile
    assert all(x is not expected and torch.equal(x, expected) for x in meanwhile[::2])


def test_two_threads_on_models_that_share_a_config():
    first = build("llama")
    models = first, type(first)(first.config).eval()
    before = snapshot(first)
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(
                lambda m: [treefold.score(m, rollouts(), strict=True) for _ in range(8)], models
            )
        )
    assert snapshot(first) == before
    for model, all_scores in zip(models, results, strict=True):
        alone = treefold.score(model, rollouts(), strict=True).logprobs
        assert all(torch.allclose(scores.logprobs, alone, atol=1e-5) for scores in all_scores)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_probe_leaves_parameters_sharded(one_rank):
    model, mesh = build("granite"), dist.init_device_mesh("cpu", (1,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert checks.verdict(Model(model)).obstacle is None
    assert all(hasattr(p, "full_tensor") for p in model.parameters())


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_learned_scale_under_a_wrapper(wrapper, one_rank):
    def scaled():
        model = build("llama")
        model.scale = nn.Parameter(torch.tensor([1.5]))
        model.register_forward_hook(lambda m, _, out: setattr(out, "logits", out.logits * m.scale))
        return model

    model, reference, (ids, mask) = scaled(), scaled(), pad(rollouts())
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    else:
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,)))
    ours = gradients(model, weighted(treefold.score(model, ids, mask, strict=True).logprobs))
    theirs = gradients(reference, weighted(row_by_row(reference, ids, mask)[0]))
    whole = (x.full_tensor() if wrapper == "fsdp2" else x for x in ours.values())
    assert_same_gradients(dict(zip(theirs, whole, strict=True)), theirs)
