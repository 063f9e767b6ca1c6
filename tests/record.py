"""Records what must not change by accident: each op's schema, and a digest of the results of each spec's calls.

    python tests/record.py [cpu] [cuda]

Calls that are new get a digest. One that has changed is refused until ORDER_VERSION has been raised.
"""

import hashlib
import json
import sys
from pathlib import Path

import torch

import samebits
from host_calls import run_on
from op_routes import for_op
from samebits.check.specs import ALL_SPECS
from samebits.ops.library import dtype_name

SCHEMAS = Path(__file__).parent / "contracts" / "schemas.txt"
DIGESTS = Path(__file__).parent / "digests"
DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def registered_schemas(library):
    return sorted(str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith(f"{library}::"))


def digest_file(device):
    """The CPU has one set of bits, and so has each GPU generation."""
    sm = samebits.device_facts(device).sm
    return DIGESTS / (f"sm{sm}.json" if sm else "cpu.json")


def op_calls(spec, device, dtype):
    """Each of the spec's calls, with the op's own arguments in place of the wrapper's."""
    calls = spec.calls_for(samebits.device_facts(device), dtype)
    return [call._replace(arguments=for_op(spec, call.arguments)) for call in calls]


def digest(results):
    data = hashlib.sha256()
    for result in results:
        data.update(result.flatten().view(torch.uint8).numpy())
    return data.hexdigest()[:16]


def digests_of(spec, device, calls):
    digests = {call.name: digest(run_on(device, spec.op, call.arguments)) for call in calls}
    assert len(digests) == len(calls), f"two calls of {spec.name} have one name"
    return digests


def all_digests(device):
    return {
        f"{spec.name}, {dtype_name(dtype)}": digests_of(spec, device, op_calls(spec, device, dtype))
        for spec in ALL_SPECS.values()
        for dtype in DTYPES
    }


def record(path, digests):
    old = json.loads(path.read_text()) if path.exists() else None
    if old and old["order_version"] == samebits.ORDER_VERSION:
        pairs = ((op, call, value) for op, calls in old["digests"].items() for call, value in calls.items())
        if changed := [f"{op}, {call}" for op, call, value in pairs if digests.get(op, {}).get(call, value) != value]:
            raise SystemExit(
                "\n".join(changed)
                + "\nThese bits have changed. If that is meant, raise the number in order_version.h and "
                "say so in CHANGELOG.md. A call with new inputs needs a new name."
            )
    path.write_text(json.dumps({"order_version": samebits.ORDER_VERSION, "digests": digests}, indent=1) + "\n")


if __name__ == "__main__":
    SCHEMAS.write_text("\n".join(registered_schemas("samebits")) + "\n")
    for device in map(torch.device, sys.argv[1:] or ["cpu"]):
        record(digest_file(device), all_digests(device))
