class DeviceFacts:
    name: str
    sm: int
    sm_count: int
    shared_bytes: int
    l2_bytes: int
    bytes_per_second: float
    architectures: str
    def __init__(
        self,
        *,
        sm: int = ...,
        sm_count: int = ...,
        shared_bytes: int = ...,
        l2_bytes: int = ...,
        bytes_per_second: float = ...,
        architectures: str | None = ...,
        name: str = ...,
    ) -> None: ...

class AttentionPlan:
    supported: bool
    reason: str
    kernel: str
    schedule: str
    lanes: int
    row_tile: int
    blocks: int
    workspace_bytes: int
    max_workspace_bytes: int
    flops: float
    bytes_moved: float
    estimated_us: float

def cpu_facts() -> DeviceFacts: ...
def cuda_facts(index: int, /) -> DeviceFacts: ...
def why_unsupported(facts: DeviceFacts, /) -> str: ...
def built_architectures() -> str: ...
def cpu_isa() -> str: ...
def plan_attention(
    facts: DeviceFacts,
    batch: int,
    rows: int,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    keys: int,
    dtype: str,
    cache_dtype: str,
    ragged: bool,
    tree: bool,
    aligned: bool,
    causal: bool,
    window: int | None,
    window_right: int | None,
    lanes: int | None,
    schedule: str | None,
    /,
) -> AttentionPlan: ...
