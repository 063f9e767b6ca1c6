"""Devices to plan for."""

from samebits import DeviceFacts

H100 = DeviceFacts()
CARDS = {
    "A100": DeviceFacts(sm=80, sm_count=108, shared_bytes=163 << 10),
    "RTX 3090": DeviceFacts(sm=86, sm_count=82, shared_bytes=99 << 10),
    "L4": DeviceFacts(sm=89, sm_count=58, shared_bytes=99 << 10),
    "H100": H100,
    "B200": DeviceFacts(sm=100, sm_count=148, shared_bytes=227 << 10),
    "RTX 5090": DeviceFacts(sm=120, sm_count=170, shared_bytes=99 << 10),
    "CPU": "cpu",
}
