"""Seeded random forests against float64, with every shape of head and every option."""

from functools import partial

import pytest
import torch
from attention_reference import (
    DTYPES,
    Batch,
    assert_same_bits,
    check,
    differentiate,
    group,
    in_each_dtype,
    on_each_device,
    plain_attention,
    random_sequences,
)

from treefold.attention import _ops

pytestmark = on_each_device


@in_each_dtype
@pytest.mark.parametrize("seed", range(4))
def test_random_forests(device, dtype, seed):
    batch = Batch(random_sequences(seed), device)
    batch.check(batch.inputs(dtype, size=[64, 128][seed % 2]))


@in_each_dtype
@pytest.mark.parametrize("size", [8, 40, 64, 72, 96, 128, 136, 192, 256, 264, 512])
def test_head_sizes(device, dtype, size):
    batch = Batch(random_sequences(size, tokens=400), device)
    batch.check(batch.inputs(dtype, heads=(2, 1), size=size))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"), [(192, 128), (128, 64), (64, 24), (256, 8), (512, 264), (320, 128)]
)
def test_narrow_values(device, dtype, size, value_size):
    batch = Batch(random_sequences(value_size, tokens=300), device)
    batch.check(batch.inputs(dtype, heads=(2, 1), size=size, value_size=value_size))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (6, 1), (14, 2), (8, 2), (32, 1)], ids=str)
def test_grouped_heads(device, dtype, heads):
    batch = Batch(group(70, [1, 66, 30]), device)
    batch.check(batch.inputs(dtype, heads=heads))


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("window", [2, 17, 64, 129, 300])
def test_windows(device, dtype, window):
    batch = Batch(random_sequences(window, tokens=700), device)
    batch.check(batch.inputs(dtype, heads=(2, 1)), window=window)


@pytest.mark.parametrize("window", [90, 2**31, 2**70])
def test_a_window_that_holds_the_longest_sequence_changes_nothing(device, window):
    batch = Batch(group(50, [40, 30]), device)
    inputs = batch.inputs(torch.bfloat16)
    torch.testing.assert_close(
        batch.attention(window=window)(**inputs), batch.attention()(**inputs)
    )


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_window_that_reaches_the_prompt_from_distant_branches(device, dtype):
    batch = Batch(group(200, [330, 1, 400, 310]), device)
    batch.check(batch.inputs(dtype, heads=(2, 1)), window=40)


@in_each_dtype
@pytest.mark.parametrize(("softcap", "scale"), [(50.0, None), (1.5, None), (5, 0.5), (None, 0.03)])
def test_scale_and_softcap(device, dtype, softcap, scale):
    batch = Batch(random_sequences(5, tokens=300), device)
    batch.check(batch.inputs(dtype), softcap=softcap, scale=scale)


@in_each_dtype
def test_sinks(device, dtype):
    batch = Batch(group(130, [1, 40, 3]), device)
    inputs = batch.inputs(dtype, heads=(16, 2), sinks=True)
    batch.check(inputs | {"sinks": 3 * inputs["sinks"]})


@pytest.mark.parametrize("sinks_dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_sinks_of_another_dtype_with_a_stride(device, sinks_dtype):
    batch = Batch(group(30, [20, 3]), device)
    inputs = batch.inputs(torch.bfloat16, heads=(16, 2), sinks=True)
    batch.check(inputs | {"sinks": inputs["sinks"].to(sinks_dtype).repeat(2)[::2]})


def test_a_sink_of_minus_infinity_changes_nothing(device):
    batch = Batch(group(30, [20, 3]), device)
    inputs = batch.inputs(torch.bfloat16)
    sinks = torch.full((4,), -torch.inf, device=device)
    results = differentiate(batch.attention(deterministic=True), inputs | {"sinks": sinks})
    assert not results.pop("sinks").any()
    torch.testing.assert_close(results, differentiate(batch.attention(deterministic=True), inputs))


@in_each_dtype
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_option_at_once(device, dtype, deterministic):
    batch = Batch(group(100, [1, 2, 90, 40]), device)
    inputs = batch.inputs(dtype, heads=(14, 2), size=72, value_size=40, sinks=True)
    batch.check(inputs, window=50, softcap=4.0, scale=0.2, deterministic=deterministic)


@in_each_dtype
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("size", [256, 512])
def test_every_option_on_wide_heads(device, dtype, deterministic, size):
    batch = Batch(group(150, [1, 2, 90, 40]), device)
    inputs = batch.inputs(dtype, heads=(6, 1), size=size, value_size=size - 8, sinks=True)
    batch.check(inputs, window=140, softcap=4.0, deterministic=deterministic)


@in_each_dtype
@pytest.mark.parametrize("window", [None, 1, 100])
@pytest.mark.parametrize("size", [64, 256, 512])
def test_two_way_spans(device, dtype, window, size):
    batch = Batch(group(300, [1, 150, 40]), device)
    spans = [(0, 3), (3, 20), (30, 290), (301, 440), (460, 491)]
    visible = batch.visible(window).clone()
    for begin, end in spans:
        visible[begin:end, begin:end] |= torch.ones_like(visible[begin:end, begin:end]).triu()

    def attend(q, k, v):
        options = None, window, None, False, torch.tensor(spans, dtype=torch.int32)
        return _ops.attend(q, k, v, None, None, None, batch.forest._table, *options)

    inputs = batch.inputs(dtype, heads=(2, 1), size=size)
    check(attend, partial(plain_attention, visible=visible), inputs)


def test_a_long_prompt_with_one_key_head_and_many_responses(device):
    """So many queries see each key tile that several tasks share it."""
    prompt, responses, heads = (2000, 160, 2) if device == "cuda" else (500, 40, 1)
    batch = Batch(group(prompt, [45 + row % 9 for row in range(responses)]), device)
    inputs = batch.inputs(torch.bfloat16, heads=(heads, 1))
    batch.check(inputs)
    if device == "cuda":  # the CPU kernel has no other mode
        batch.check(inputs, deterministic=True)


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("switch", ["argument", "torch"])
def test_determinism(device, window, switch, request):
    batch = Batch(group(700, [150] * 12), device)
    inputs = batch.inputs(torch.bfloat16, heads=(4, 1), sinks=True)
    if switch == "torch":
        request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
        torch.use_deterministic_algorithms(True)
    function = batch.attention(window=window, deterministic=switch == "argument")
    first = differentiate(function, inputs)
    for _ in range(3):
        assert_same_bits(differentiate(function, inputs), first)
