"""Devices to plan for. `shared_bytes` is the most that one block may ask for, which the compute capability fixes."""

from samebits import DeviceFacts


def card(name, sm, sm_count, shared_kb, l2_mb):
    return DeviceFacts(name=name, sm=sm, sm_count=sm_count, shared_bytes=shared_kb << 10, l2_bytes=l2_mb << 20)


def changed(facts, **changes):
    names = ("name", "sm", "sm_count", "shared_bytes", "l2_bytes", "bytes_per_second", "architectures")
    return DeviceFacts(**{name: getattr(facts, name) for name in names} | changes)


T4 = card("T4", 75, 40, 64, 4)  # too old
H100 = card("H100", 90, 132, 227, 50)
H200 = changed(H100, name="H200", l2_bytes=60 << 20, bytes_per_second=4.814e12)
GPUS = {
    "A100": card("A100", 80, 108, 163, 40),
    "RTX 3090": card("RTX 3090", 86, 82, 99, 6),
    "L4": card("L4", 89, 58, 99, 48),
    "H100": H100,
    "B200": card("B200", 100, 148, 227, 126),
    "RTX 5090": card("RTX 5090", 120, 170, 99, 96),
}
CARDS = GPUS | {"CPU": "cpu"}
