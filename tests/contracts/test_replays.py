"""Calls beside each other: a long run of graph replays on two streams, and two threads."""

import faulthandler
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import samebits
from attention_cases import random_case
from head_support import random_head
from mla_cases import dense_case
from support import capture, ints

REPLAYS, ROWS, WIDTH, VOCAB = 100_000, 4, 512, 20_000
MLA_SCHEDULES = ("split", "balanced")  # under the second, blocks wait for each other
HANG_SECONDS = 120  # a stuck kernel would block the process for good, so this ends it with a traceback


class Step:
    """A decode step in which each kernel reads what the one in front wrote, from inputs of its own."""

    def __init__(self):
        dtype = torch.bfloat16
        self.attention = random_case(dtype, [1500], ROWS, (4, 2), WIDTH // 4)
        self.mla = dense_case(dtype, [700, 70], 1, ROWS // 2)
        self.head = random_head(ROWS, WIDTH, VOCAB, 64, 32, dtype)
        self.x, self.lens, self.seeds = torch.randn(ROWS, WIDTH).to(dtype), ints([1500]), torch.arange(ROWS)
        self.weights = [(torch.randn(outputs, WIDTH) / WIDTH**0.5).to(dtype) for outputs in (WIDTH, 576)]

        outputs = {
            "q": (dtype, ROWS, WIDTH), "attended": (dtype, ROWS, WIDTH), "latent_q": (dtype, ROWS, 576),
            "split": (dtype, ROWS, WIDTH), "balanced": (dtype, ROWS, WIDTH), "logits": (dtype, ROWS, VOCAB),
            "ids": (torch.int32, ROWS, 32), "log_probs": (torch.float32, ROWS, 32), "tokens": (torch.int32, 2, ROWS),
        }  # fmt: skip
        plans = [self.mla.plan(schedule=schedule) for schedule in MLA_SCHEDULES]
        plans += [self.attention.plan("split"), self.head.plan()]
        sizes = [math.prod(shape) * each.itemsize for each, *shape in outputs.values()]
        self.memory = torch.empty(sum(sizes) + max(plan.workspace_bytes for plan in plans), dtype=torch.uint8)
        self.results, self.workspace = self.memory[: sum(sizes)], self.memory[sum(sizes) :]
        parts = zip(outputs.items(), self.results.split(sizes), strict=True)
        self.out = {name: part.view(each).view(shape) for (name, (each, *shape)), part in parts}

    def run(self):
        def by_head(name):
            return out[name].view(1, ROWS, 4, -1).transpose(1, 2)

        def by_latent_head(name):
            return out[name].view(2, ROWS // 2, 1, -1)

        out, case, shared = self.out, self.attention, {"workspace": self.workspace}
        self.memory.fill_(0xFF)  # or a result that was read too early would be the last replay's, and right
        samebits.linear(self.x, self.weights[0], constant_weight=True, out=out["q"])
        samebits.attention(by_head("q"), case.k, case.v, self.lens, out=by_head("attended"), schedule="split", **shared)
        samebits.linear(out["attended"], self.weights[1], out=out["latent_q"])
        latent = self.mla.changed(q=by_latent_head("latent_q")).arguments
        for schedule in MLA_SCHEDULES:
            samebits.mla_attention(**latent, out=by_latent_head(schedule), schedule=schedule, **shared)
        self.head.hidden = out["balanced"]
        samebits.linear(self.head.hidden, self.head.lm_head, out=out["logits"])
        samebits.sample(out["logits"], self.seeds, self.seeds, top_k=50, top_p=0.9, out=out["tokens"][0])
        self.head.run(out=(out["ids"], out["log_probs"]), **shared)
        samebits.sample(out["log_probs"], self.seeds, self.seeds, token_ids=out["ids"], out=out["tokens"][1])

    def run_and_count(self, want, matches):
        self.run()
        matches += (self.results.view(torch.int64) == want.view(torch.int64)).all()


def test_replays_on_two_streams_beside_other_work(cuda, capfd):
    steps, matches = [Step(), Step()], torch.zeros(2, dtype=torch.int64)
    wanted, graphs = [], []
    for step, count in zip(steps, matches, strict=True):
        step.run()
        assert all(part.isfinite().all() for part in step.out.values())
        assert (step.out["tokens"] >= 0).all()
        wanted.append(step.results.clone())
        step.run_and_count(wanted[-1], count)  # loads torch's kernels before the capture
        graphs.append(capture(partial(step.run_and_count, wanted[-1], count)))
    assert not torch.equal(*wanted)
    matches.zero_()

    streams, other_stream = [torch.cuda.Stream(), torch.cuda.Stream()], torch.cuda.Stream()
    square, product = torch.randn(2, 3072, 3072).bfloat16()
    torch.cuda.synchronize()
    with capfd.disabled():
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            for _ in range(REPLAYS // 20):
                for stream, graph in zip(streams, graphs, strict=True):
                    with torch.cuda.stream(stream):
                        for _ in range(10):
                            graph.replay()
                # The other work keeps pace with the replays, or it would all be over long before them.
                with torch.cuda.stream(other_stream):
                    for _ in range(4):
                        torch.mm(square, square, out=product)
                other_stream.wait_stream(streams[0])
            torch.cuda.synchronize()
        finally:
            faulthandler.cancel_dump_traceback_later()
    assert matches.tolist() == [REPLAYS // 2] * 2


def test_each_thread_sees_its_own_values(device):
    """What streams are to a GPU, threads are to the CPU. On a GPU, each thread also has a stream of its own."""

    def calls(index):
        with device, torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None):
            q, latent_q = torch.zeros(1, 8, 1, 64).half(), torch.zeros(1, 2, 1, 576).half()
            k, v, latents = (torch.zeros(shape).half() for shape in [(1, 2, 300, 64)] * 2 + [(1, 300, 576)])
            errors = torch.zeros((), dtype=torch.int64)
            for value in range(index, 400, 2):
                errors += (samebits.attention(q, k, v.fill_(value)) != value).sum()
                errors += (samebits.mla_attention(latent_q, latents.fill_(value), scale=1.0) != value).sum()
            return errors.item()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(calls, range(2))) == [0, 0]
