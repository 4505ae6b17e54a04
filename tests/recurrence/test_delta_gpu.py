"""What is particular to the delta rule on a GPU: streams, never waiting, memory, a full card."""

from functools import partial

import pytest
import torch
from delta_reference import BOUNDS, Batch, differentiate, noise_like, relative_error
from forests import assert_same_bits, star

import treefold

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 200_000_000  # about 0.1 s


@pytest.fixture
def batch():
    return Batch(star(100, [70, 9]), "cuda")


@pytest.mark.usefixtures("deterministic")
def test_a_second_stream(batch):
    """The inputs arrive late on that stream, so a kernel on any other would read zeros."""
    inputs = batch.placed(batch.inputs())
    d_out = noise_like(inputs["v"])
    expected = differentiate(batch.delta_rule, inputs, d_out)
    late = {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)
        torch._foreach_copy_(list(late.values()), list(inputs.values()))
        assert_same_bits(differentiate(batch.delta_rule, late, d_out), expected)


def test_even_a_new_forest_never_waits_for_the_gpu(batch):
    inputs = batch.placed(batch.inputs(sizes=(20, 12)))
    d_out = noise_like(inputs["v"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = differentiate(batch.delta_rule, inputs, d_out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("name", ["k", "v", "g", "beta", "forest"])
def test_an_argument_left_on_the_cpu(batch, name):
    arguments = batch.placed(batch.inputs()) | {"forest": batch.forest}
    arguments[name] = arguments[name].to("cpu")
    with pytest.raises(ValueError, match=f"^{name}: .*cpu"):
        treefold.delta_rule(**arguments)


def qwen_inputs(tokens):
    """Qwen3.5-9B's heads; and the output's gradient."""
    torch.manual_seed(0)
    q, k, v, d_out = (
        torch.randn(tokens, heads, 128, device="cuda", dtype=torch.bfloat16)
        for heads in (16, 16, 32, 32)
    )
    g, beta = torch.rand(2, tokens, 32, device="cuda")
    g *= -torch.logspace(0, -3, 32, device="cuda")
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta}, d_out


def test_thousands_of_leaves_need_little_memory():
    """A state for each leaf would take 8 GiB."""
    batch = Batch(star(1024, [2, 3, 4, 7] * 1024), "cuda")
    inputs, d_out = qwen_inputs(batch.tokens)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = differentiate(partial(batch.delta_rule, normalize=True), inputs, d_out)
    peak = torch.cuda.max_memory_allocated() - before
    assert peak - sum(result.nbytes for result in results.values()) < 2**30
    assert all(result.isfinite().all() for result in results.values())


def test_more_tasks_than_multiprocessors():
    """The last key head gets what the CPU kernel gives it in float32."""
    runs = [*star(700, [130, 5, 64, 1] * 6), (24, 90), (24, 3), (-1, 200)]
    batch = Batch(runs, "cuda")
    inputs, d_out = qwen_inputs(batch.tokens)
    results = differentiate(partial(batch.delta_rule, normalize=True), inputs, d_out)

    def last_heads(tensor):
        return tensor[:, -(tensor.shape[1] // 16) :].cpu().float()

    expected = differentiate(
        partial(batch.delta_rule, normalize=True),
        {name: last_heads(tensor) for name, tensor in inputs.items()},
        last_heads(d_out),
    )
    errors = {name: relative_error(last_heads(x), expected[name]) for name, x in results.items()}
    assert all(error <= BOUNDS[torch.bfloat16] for error in errors.values()), errors
