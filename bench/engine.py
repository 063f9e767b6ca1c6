"""The engine and the vLLM plugin beside vLLM, on random bfloat16 weights of Qwen3-8B's shape.

Each runs in a process of its own. A step is the time that 256 more tokens add to prompts of 880, over 256. The mixed
load is 256 greedy requests, with prompts of 64 to 1,024 tokens and budgets of 32 to 512. It runs twice, since the first
time may compile or capture.
"""

import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from harness import Benchmark, Case, Row

VOCAB = 151936
VLLM_CACHE_BYTES = 34 << 30  # holds all the requests at their full lengths, and spares vLLM a minute of profiling
Generate = Callable[[list[list[int]], list[int]], list[int]]
"""From prompts and budgets to the number of tokens that each got."""


def qwen3_8b() -> Any:
    from transformers import Qwen3Config

    return Qwen3Config(
        hidden_size=4096, intermediate_size=12288, num_hidden_layers=36, num_attention_heads=32, num_key_value_heads=8,
        head_dim=128, vocab_size=VOCAB, eos_token_id=None, architectures=["Qwen3ForCausalLM"],
    )  # fmt: skip


def random_decoder() -> Any:
    import torch
    import transformers

    import samebits

    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(qwen3_8b(), dtype=torch.bfloat16)
    return samebits.Decoder.from_transformers(model, copy=True)


def ours() -> Generate:
    decoder = random_decoder()
    return lambda prompts, budgets: [len(result.tokens) for result in decoder.generate(prompts, budgets)]


def vllm(switch: str | None) -> Generate:
    os.environ.update({name: str(int(name == switch)) for name in ("VLLM_BATCH_INVARIANT", "SAMEBITS_VLLM")})
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        qwen3_8b().save_pretrained(folder)
        llm = LLM(
            folder, dtype="bfloat16", load_format="dummy", skip_tokenizer_init=True, enable_prefix_caching=False,
            kv_cache_memory_bytes=VLLM_CACHE_BYTES, gpu_memory_utilization=0.3,  # the share is only checked to be free
        )  # fmt: skip

    def generate(prompts: list[list[int]], budgets: list[int]) -> list[int]:
        greedy = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in budgets]
        answers = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
        return [len(answer.outputs[0].token_ids) for answer in answers]

    return generate


ENGINES = {
    "samebits": ours,
    "vllm": partial(vllm, None),
    "vllm_invariant": partial(vllm, "VLLM_BATCH_INVARIANT"),
    "vllm_plugin": partial(vllm, "SAMEBITS_VLLM"),
}


def mixed_load(rng: random.Random) -> tuple[list[list[int]], list[int]]:
    prompts = [random_prompt(rng, rng.randint(64, 1024)) for _ in range(256)]
    return prompts, [rng.randint(32, 512) for _ in range(256)]


def random_prompt(rng: random.Random, length: int) -> list[int]:
    return [rng.randrange(10, VOCAB) for _ in range(length)]


def figures(engine: str, seed: int) -> Row:
    generate, rng, row = ENGINES[engine](), random.Random(seed), {}

    def seconds(prompts: list[list[int]], budgets: list[int]) -> float:
        start = time.perf_counter()
        if generate(prompts, budgets) != budgets:
            raise AssertionError(f"{engine} did not give each prompt its budget")
        return time.perf_counter() - start

    for batch in (1, 64):
        prompts = [random_prompt(rng, 880) for _ in range(batch)]
        long, short = (min(seconds(prompts, [budget] * batch) for _ in range(2)) for budget in (272, 16))
        row[f"step_ms_batch_{batch}"] = (long - short) / 256 * 1e3
    prompts, budgets = mixed_load(rng)
    return row | {name: sum(budgets) / seconds(prompts, budgets) for name in ("first_tokens_per_s", "tokens_per_s")}


def leaving_no_children(call: Callable[..., Any], *arguments: object) -> Any:
    """vLLM's engine is a child process that never ends by itself, and this one would wait for it."""
    try:
        return call(*arguments)
    finally:
        for child in multiprocessing.active_children():
            child.kill()


def in_own_process(call: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(leaving_no_children, call, *arguments).result()


def describe_machine() -> str:
    from importlib.metadata import distributions

    from timing import machine

    return machine(*(f"vllm {found.version}" for found in distributions(name="vllm")))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_setting("--seed", type=int, default=0, help="of the prompts and budgets")
    arguments = benchmark.parse_args()
    cases = (Case({"engine": engine}, partial(in_own_process, figures, engine, arguments.seed)) for engine in ENGINES)
    benchmark.run(cases, arguments, partial(in_own_process, describe_machine))


if __name__ == "__main__":
    main()
