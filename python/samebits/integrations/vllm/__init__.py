"""The vLLM plugin. With `SAMEBITS_VLLM=1`, vLLM runs the model and the sampler on samebits, with a `Decoder`'s bits.

vLLM finds `platform` through an entry point. That platform checks the options, and names a worker (`_worker`), which
loads our model (`_model`) and puts in our sampler (`_sampler`). The server, the scheduler, the paged cache, the CUDA
graphs, the process groups and the drafters stay vLLM's.
"""

import os


def platform() -> str | None:
    """The class that vLLM is to use, if the plugin is asked for. vLLM would log an error from here and go on."""
    if os.environ.get("SAMEBITS_VLLM", "").lower() in ("", "0", "false", "no", "off"):
        return None
    import torch

    has_gpu = torch.cuda.device_count() > 0  # unlike is_available(), it leaves the process free to fork
    return f"{__name__}._gpu_platform.GpuPlatform" if has_gpu else f"{__name__}._cpu_platform.CpuPlatform"
