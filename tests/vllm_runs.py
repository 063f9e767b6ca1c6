"""Runs vLLM in processes of its own, since it changes torch's globals. It is also the program of such a process."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

needs_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="vLLM is not installed: `make vllm`")
_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0",
}  # fmt: skip
# The cache is small, and the share of the GPU is only checked to be free.
SMALL = {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05}


@contextmanager
def process(arguments, device, log, **variables):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device.type == "cpu" else {}
    environment = os.environ | _LOCAL | hidden | {"SAMEBITS_VLLM": "1"} | variables
    with log.open("w") as file:
        child = subprocess.Popen(
            [sys.executable, *map(str, arguments)], env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield child
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def run(folder, device, job, **variables):
    """`job` is {"engine": options, "calls": [[[prompt, settings], ...], ...]}, or {"configs": [options, ...]}."""
    (folder / "job.json").write_text(json.dumps(job))
    with process([__file__, folder / "job.json", folder / "out.json"], device, folder / "log", **variables) as child:
        assert child.wait(900) == 0, (folder / "log").read_text()[-6000:]
    return json.loads((folder / "out.json").read_text())


@contextmanager
def serving(folder, device, model, *flags, **variables):
    """The URL of a `vllm serve` on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / f"serve-{port}.log"
    words = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1", "--port", port, *flags]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    with process(words, device, log, **variables) as child:
        deadline = time.monotonic() + 600
        while not _answers(f"{url}/health"):
            assert child.poll() is None, log.read_text()[-6000:]
            assert time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield url


def _answers(url):
    with suppress(OSError), urllib.request.urlopen(url):
        return True
    return False


def _listed(steps):
    return steps and [step and {token: [entry.logprob, entry.rank] for token, entry in step.items()} for step in steps]


def _with_integer_keys(pairs):
    return {int(key) if key.isdecimal() else key: value for key, value in pairs}


def _generate(engine, calls):
    from vllm import LLM, SamplingParams

    llm, results = LLM(disable_log_stats=False, **engine), []
    for call in calls:
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in call]
        outputs = llm.generate(prompts, [SamplingParams(**settings) for _, settings in call], use_tqdm=False)
        results.append([
            {
                "tokens": list(sample.token_ids), "logprobs": _listed(sample.logprobs),
                "prompt_logprobs": _listed(output.prompt_logprobs),
            }
            for output in outputs for sample in output.outputs
        ])  # fmt: skip
    counts = {metric.name: metric.value for metric in llm.get_metrics() if hasattr(metric, "value")}
    return {"results": results, "counts": counts}


def _refusal(options):
    from vllm import EngineArgs

    try:
        EngineArgs(**options).create_engine_config()
    except ValueError as error:
        return str(error)
    return None


if __name__ == "__main__":
    given = json.loads(Path(sys.argv[1]).read_text(), object_pairs_hook=_with_integer_keys)
    answer = list(map(_refusal, given["configs"])) if "configs" in given else _generate(**given)
    Path(sys.argv[2]).write_text(json.dumps(answer))
    os._exit(0)  # vLLM's own shutdown is slow, and the caller ends its children
