"""MLA under graph capture, on streams and with workspaces."""

import pytest
import torch

import samebits
from mla_cases import dense_case
from support import NAN, assert_same_bits, capture, ints


@pytest.mark.parametrize("schedule", ["whole", "split", "balanced"])
def test_one_graph_serves_every_length(cuda, schedule):
    case = dense_case(torch.bfloat16, [8192, 8192], heads=40)
    out = case.run()[0]
    case["seq_lens"].fill_(1)
    graph = capture(lambda: samebits.mla_attention(**case.arguments, out=out, schedule=schedule))
    for replayed in ([8192, 3], [257, 0], [2, 4097]):
        case["seq_lens"].copy_(ints(replayed))
        graph.replay()
        assert_same_bits(out, case.run()[0])


def test_the_planned_workspace_is_enough_and_needed(device):
    case = dense_case(torch.float16, [2000, 3, 900, 0], 2, 20)
    for way in case.ways():
        size = case.plan(**way).workspace_bytes
        buffer = torch.full((size + 256,), 0xFF, dtype=torch.uint8)
        assert_same_bits(case.run(workspace=buffer[:size], **way), case.run())
        assert (buffer[size:] == 0xFF).all()
        if size:
            with pytest.raises(RuntimeError, match=f"mla_attention: workspace needs {size} bytes, got {size - 1}"):
                case.run(workspace=buffer[: size - 1], **way)


@pytest.mark.parametrize("schedule", ["whole", "split", "balanced"])
def test_a_kernel_that_starts_early_sees_what_the_one_in_front_wrote(cuda, schedule):
    """Our own kernels write the queries, the length and a key, behind a slow one."""
    case = dense_case(torch.bfloat16, [2048])
    x, weight = torch.randn(1, 4096).bfloat16(), torch.randn(16 * 576, 4096).bfloat16() / 64
    peaked = torch.nn.functional.one_hot(torch.tensor([1500]), 2048).float()
    pick, out = samebits.select(peaked)._replace(first=case["seq_lens"]), case.run()[0]

    def chain(between):
        case["seq_lens"].fill_(3)
        for step in (
            lambda: samebits.linear(x, weight, out=case["q"].view(1, -1)),
            lambda: samebits.select(peaked, out=pick),
            lambda: samebits.mla_write(case["kv_cache"], *case["q"][:, 0].split(512, -1), slots=slot),
            lambda: samebits.mla_attention(**case.arguments, out=out, schedule=schedule),
        ):
            step()
            between()

    slot = ints([[7]])
    chain(torch.cuda.synchronize)
    want = out.clone()
    graph = capture(lambda: chain(lambda: None))
    for _ in range(20):
        case["q"].fill_(NAN)
        case["kv_cache"][0, 7] = NAN
        graph.replay()
        assert_same_bits(out, want)


def test_two_streams_have_a_queue_each(cuda):
    case = dense_case(torch.bfloat16, [6000] * 12, heads=64)
    want, outs, streams = case.run()[0], [], [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for call in range(60):
        with torch.cuda.stream(streams[call % 2]):
            outs.append(samebits.mla_attention(**case.arguments, schedule="balanced"))
    torch.cuda.synchronize()
    assert_same_bits(outs, [want] * len(outs))


def test_a_graphs_workspace_does_not_go_stale(cuda):
    small, large = dense_case(torch.bfloat16, [900]), dense_case(torch.bfloat16, [3000] * 6, 4)
    want = small.run()[0]
    out = torch.full_like(want, NAN)
    graph = capture(lambda: samebits.mla_attention(**small.arguments, out=out))
    large.run()
    canaries = [torch.full((size,), 7, dtype=torch.uint8) for size in (small.plan().workspace_bytes, 1 << 24) * 4]
    graph.replay()
    assert_same_bits(out, want)
    assert all((canary == 7).all() for canary in canaries)
