"""Attention under graph capture, on streams and with workspaces."""

import pytest
import torch

import samebits
from attention_cases import SCHEDULES, random_case
from support import NAN, assert_same_bits, capture, ints


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_graph_serves_every_length(cuda, dtype, schedule):
    case = random_case(dtype, [8192, 8192])
    schedule = schedule if schedule in case.schedules() else None
    lens, out = ints([1, 1]), torch.empty_like(case.q)
    graph = capture(lambda: samebits.attention(case.q, case.k, case.v, lens, out=out, schedule=schedule))
    for replayed in ([8192, 3], [257, 0], [2, 4097]):
        lens.copy_(ints(replayed))
        graph.replay()
        assert_same_bits(out, samebits.attention(case.q, case.k, case.v, lens))


def test_one_graph_serves_every_mix(cuda):
    case = random_case(torch.bfloat16, [3000] * 6, [100] * 6, (16, 4), 128)
    lens, offsets, out = ints(case.lens), case.options["row_offsets"], torch.empty_like(case.q)
    graph = capture(lambda: samebits.attention(case.q, case.k, case.v, lens, row_offsets=offsets, out=out))
    for rows in ([1] * 6, [595, 1, 1, 1, 1, 1], [0, 8, 8, 300, 0, 1], [0] * 6):
        offsets.copy_(ints([0, *rows]).cumsum(0))
        lens.copy_(torch.randint(600, 3000, (6,)))
        graph.replay()
        assert_same_bits(out, samebits.attention(case.q, case.k, case.v, lens, row_offsets=offsets, schedule="whole"))


def test_a_graphs_workspace_does_not_go_stale(cuda):
    small, large = random_case(torch.bfloat16, [500]), random_case(torch.bfloat16, [3000] * 6, 8)
    lens, out = ints(small.lens), torch.empty_like(small.q)
    graph = capture(lambda: samebits.attention(small.q, small.k, small.v, lens, out=out))
    want = small.run()[0]
    large.run()
    canaries = [torch.full((size,), 7, dtype=torch.uint8) for size in (small.plan().workspace_bytes, 1 << 24) * 4]
    graph.replay()
    assert_same_bits(out, want)
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("lens", [[900], [2000, 3, 40, 0] * 4], ids=["one", "many"])
def test_the_planned_workspace_is_enough_and_needed(device, dtype, lens):
    case = random_case(dtype, lens, 3)
    size = case.plan().workspace_bytes
    buffer = torch.full((size + 256,), 0xFF, dtype=torch.uint8)
    assert_same_bits(case.run(workspace=buffer[:size]), case.run(schedule="whole"))
    assert (buffer[size:] == 0xFF).all()
    with pytest.raises(RuntimeError, match=f"attention: workspace needs {size} bytes, got {size - 1}"):
        case.run(workspace=buffer[: size - 1])


def test_nothing_is_allocated_given_the_buffers(cuda):
    case = random_case(torch.bfloat16, [900])
    lens, out = ints(case.lens), torch.empty_like(case.q)
    workspace = torch.empty(case.plan().workspace_bytes, dtype=torch.uint8)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    samebits.attention(case.q, case.k, case.v, lens, out=out, workspace=workspace)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before


def test_each_stream_sees_its_own_work(cuda):
    q, k = torch.zeros(1, 8, 1, 64, dtype=torch.float16), torch.zeros(1, 2, 2000, 64, dtype=torch.float16)
    streams = [(torch.cuda.Stream(), torch.empty_like(k), q.new_empty((200, *q.shape))) for _ in range(2)]
    torch.cuda.synchronize()
    for call in range(200):
        for index, (stream, v, outs) in enumerate(streams):
            with torch.cuda.stream(stream):
                samebits.attention(q, k, v.fill_(2 * call + index), out=outs[call])
    torch.cuda.synchronize()
    for index, (_, _, outs) in enumerate(streams):
        assert (outs.flatten(1) == 2 * torch.arange(200)[:, None] + index).all()


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_kernel_that_starts_early_sees_what_the_one_in_front_wrote(cuda, schedule):
    """Our own kernels write the next ones' weights, queries, keys and lengths."""
    x, w = torch.randn(2048, 4096).bfloat16(), torch.randn(512, 4096).bfloat16() / 64
    case = random_case(torch.bfloat16, [2048], 1, (8, 1), 256)
    schedule = schedule if schedule in case.schedules() else None
    peaked = torch.nn.functional.one_hot(torch.tensor([1500]), 2048).float()

    def chain(between):
        weight, lens = torch.full((2048, 512), NAN).bfloat16(), torch.full((1,), 3, dtype=torch.int32)
        pick = samebits.select(peaked)._replace(first=lens)
        steps = [
            lambda: samebits.linear(x, w, out=weight),
            lambda: samebits.linear(w[:1, :512], weight, out=case.q.view(1, 2048)),
            lambda: samebits.select(peaked, out=pick),
            lambda: samebits.kv_write(case.k, case.v, case.q[:, :1], case.q[:, 1:2], slots=lens[None]),
            lambda: samebits.attention(case.q, case.k, case.v, lens, out=out, schedule=schedule),
        ]
        for step in steps:
            step()
            between()

    out = torch.empty_like(case.q)
    chain(torch.cuda.synchronize)
    want = out.clone()
    graph = capture(lambda: chain(lambda: None))
    for _ in range(20):
        case.q.fill_(NAN)
        graph.replay()
        assert_same_bits(out, want)
