"""Streams, threads and copies: each call has the bits of a lone call, and disturbs nothing around it."""

import copy
import gc
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
import torch

from samebits import Decoder
from samebits.decoder import capture
from samebits.models.transformer import Transformer
from support import assert_same_bits
from tiny_models import random_ids, sentencepiece_tokenizer, tiny_model

BUSY_CYCLES = 20_000_000  # about 10 ms


@pytest.fixture(params=[False, True], ids=["shared", "copied"])
def new_decoder(request):
    model = tiny_model("qwen3", vocab_size=264).bfloat16()
    return lambda device: Decoder.from_transformers(model.to(device), copy=request.param)


def sampled(decoder, prompt):
    return decoder.generate([prompt, prompt[:2]], 12, "ngram", temperature=1.0, adapt=False)


def during_captures(monkeypatch, action):
    """Runs `action` in another thread, in the middle of each capture. Returns the list of what it gave."""
    head, results = Transformer.head, []

    def interrupted(*arguments):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as pool:
                results.append(pool.submit(action).result())
        return head(*arguments)

    monkeypatch.setattr(Transformer, "head", interrupted)
    return results


def test_calls_on_two_streams(cuda, new_decoder):
    lone, decoder, streams = new_decoder(cuda), new_decoder(cuda), [torch.cuda.Stream(), torch.cuda.Stream()]
    prompts = [random_ids(500), random_ids(500)]
    want, want_text = [lone.logits(prompt, 8) for prompt in prompts], lone.generate(prompts[1:], 12)
    for _ in range(10):
        got = []
        for stream, prompt in zip(streams, prompts, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(BUSY_CYCLES)
                got.append(decoder.logits(prompt, 8))
        with torch.cuda.stream(streams[0]):
            assert decoder.generate(prompts[1:], 12) == want_text
        torch.cuda.synchronize()
        assert_same_bits(got, want)


@pytest.mark.parametrize("own_decoders", [False, True])
@pytest.mark.slow
def test_threads(device, new_decoder, own_decoders):
    """On a GPU, two of them use the default stream, and two have streams of their own."""
    lone, common, start = new_decoder(device), new_decoder(device), threading.Barrier(4)
    prompts = [random_ids(count) for count in (3, 9, 20, 70, 130)]
    want = [(lone.logits(prompt), sampled(lone, prompt)) for prompt in prompts]

    def work(first):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream()) if first % 2 and device.type == "cuda" else nullcontext():
            decoder = new_decoder(device) if own_decoders else common
            for turn in range(first, first + len(prompts)):
                prompt, (logits, results) = prompts[turn % len(prompts)], want[turn % len(prompts)]
                assert_same_bits(decoder.logits(prompt), logits)
                assert sampled(decoder, prompt) == results

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_another_thread_draws_random_numbers_during_a_capture(cuda, new_decoder, monkeypatch):
    prompt = random_ids(9)
    want, decoder = sampled(new_decoder(cuda), prompt), new_decoder(cuda)
    torch.cuda.manual_seed(1)
    drawn = during_captures(monkeypatch, lambda: torch.rand(8, device="cuda").tolist())
    assert [sampled(decoder, prompt) for _ in range(2)] == [want] * 2
    torch.cuda.manual_seed(1)
    assert len(drawn) >= 2
    assert drawn == [torch.rand(8).tolist() for _ in drawn]


def _use_every_stream():
    for _ in range(64):  # torch hands out 32 in turn
        with torch.cuda.stream(torch.cuda.Stream()):
            assert torch.ones(5, device="cuda").sum().item() == 5


def _wait_for_the_device():
    with suppress(RuntimeError):  # CUDA refuses this during anyone's capture, and spoils that capture
        torch.cuda.synchronize()


@pytest.mark.parametrize("action", [_use_every_stream, torch.cuda.empty_cache, gc.collect, _wait_for_the_device])
def test_another_threads_work_during_a_capture(cuda, new_decoder, monkeypatch, action):
    prompt = random_ids(9)
    want, decoder = sampled(new_decoder(cuda), prompt), new_decoder(cuda)
    with monkeypatch.context() as patches:
        done = during_captures(patches, action)
        assert sampled(decoder, prompt) == want
    assert done
    assert sampled(decoder, prompt) == want
    monkeypatch.delattr(capture.Arena, "capture")  # every step is a graph by now
    assert sampled(decoder, prompt) == want


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)
def test_a_copy_of_a_used_decoder(device, new_decoder, duplicate):
    decoder, prompt = new_decoder(device), random_ids(9)
    decoder.tokenizer = sentencepiece_tokenizer()
    logits, results = decoder.logits(prompt), decoder.generate([prompt], 8, decoder)
    twin = duplicate(decoder)
    decoder.lm_head.zero_()
    assert_same_bits(twin.logits(prompt), logits)
    assert twin.generate([prompt], 8, twin) == results


def test_a_decoder_that_is_copied_with_its_model_follows_the_copy():
    model = tiny_model()
    model.rollouts = Decoder.from_transformers(model)
    twin = copy.deepcopy(model)
    twin.lm_head.weight.data.zero_()
    assert not twin.rollouts.logits([1]).any()
    assert model.rollouts.logits([1]).all()


def test_a_capture_leaves_the_allocators_cache_alone(cuda, new_decoder):
    decoder = new_decoder(cuda)
    torch.empty(1 << 30, dtype=torch.uint8)
    reserved, frees = torch.cuda.memory_reserved(), torch.cuda.memory_stats()["num_device_free"]
    sampled(decoder, random_ids(9))
    assert torch.cuda.memory_reserved() >= reserved
    assert torch.cuda.memory_stats()["num_device_free"] == frees


def test_a_capture_that_lacks_memory_takes_it_from_the_cache(cuda, new_decoder, monkeypatch):
    prompt = random_ids(9)
    want, decoder = sampled(new_decoder(cuda), prompt), new_decoder(cuda)
    torch.cuda.empty_cache()
    for size in (1 << 30, 1 << 19):  # for each of the allocator's two pools
        [torch.empty(size, dtype=torch.uint8) for _ in range(1 if size > 1 << 20 else 16)]
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
    try:
        assert [sampled(decoder, prompt) for _ in range(2)] == [want] * 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    monkeypatch.delattr(capture.Arena, "capture")
    assert sampled(decoder, prompt) == want


def test_graphs_keep_their_memory_while_they_live_and_no_longer(cuda, new_decoder):
    def reserved():
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    prompt = random_ids(9)
    want = sampled(new_decoder(cuda), prompt)
    before, decoder, marks = reserved(), new_decoder(cuda), []
    for _ in range(3):
        for batch in (1, 3):
            decoder.generate([prompt] * batch, 3)
        sampled(decoder, prompt)
        marks.append(torch.cuda.memory_reserved())
    assert marks[2] == marks[1]
    reserved()
    assert sampled(decoder, prompt) == want
    del decoder
    assert reserved() <= before
