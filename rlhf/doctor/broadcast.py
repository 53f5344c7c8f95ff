"""Sends checksummed buffers from rank 0 to every device, over the group that weights take."""

from collections.abc import Iterator

from rlhf.doctor.findings import Finding
from rlhf.doctor.probe import Probe
from rlhf.doctor.software import some, split, spread
from rlhf.errors import RunError
from rlhf.runtime.groups import WorkerGroup

BUFFERS = 4
BUFFER_BYTES = {"nccl": 2**27, "gloo": 2**24}
SLOW_BYTES_PER_S = 1e9
"""Below this, the sync of a 7B model takes a quarter of a minute."""


def check(
    group: WorkerGroup[Probe], backend: str, settings: list[dict[str, str]], limit_s: float
) -> Iterator[Finding]:
    """`settings` has each rank's NCCL variables."""
    if backend == "nccl" and (clashes := list(disagreements(settings))):
        yield from clashes
        return
    homes = group.cluster.reservation.layout.nodes
    remedy = remedies(backend, settings[0], len(set(homes)), len(homes))
    sent = group.wait(group.call(Probe.fill, BUFFERS, BUFFER_BYTES[backend]))[0]
    calls = group.cluster.calls
    calls.stall_s = limit_s
    try:
        timeout_s = 4 * limit_s  # The driver's report of a stall comes first.
        (address,) = group.wait([group.on(group.members[0], Probe.listen, timeout_s)])
        group.wait(group.call(Probe.join, backend, address, timeout_s))
        speeds = group.wait(group.call(Probe.broadcast))
        received = group.wait(group.call(Probe.checksums))
    except RunError as error:
        yield Finding("FAULT", f"The {backend} broadcast hung or failed. {error}", remedy)
    else:
        yield judge(backend, sent, received, min(speeds), remedy)


def disagreements(settings: list[dict[str, str]]) -> Iterator[Finding]:
    table = {f"rank {rank}": own for rank, own in enumerate(settings)}
    for name in split(table)[1]:
        text = f"{name} differs, so NCCL would hang: {spread(table, name)}"
        yield Finding("FAULT", text, f"Set it alike with cluster.env.{name}")


def judge(
    backend: str, sent: list[int], received: list[list[int]], speed: float, remedy: str
) -> Finding:
    """`received` has each rank's checksums; `speed` is the slowest rank's, in bytes a second."""
    if corrupt := [str(rank) for rank, own in enumerate(received) if own != sent]:
        text = f"The {backend} broadcast arrived corrupt on rank {some(corrupt)}"
        return Finding("FAULT", text, remedy)
    if len(received) == 1:
        return Finding("note", f"{backend} starts, but one device gives no bandwidth to measure")
    text = f"{backend} over {len(received)} ranks: {speed / 1e9:.2f} GB/s, checksums equal"
    if backend == "nccl" and speed < SLOW_BYTES_PER_S:
        return Finding(
            "note",
            f"{text}, which is slow",
            "Name the fast network with cluster.env.NCCL_SOCKET_IFNAME or cluster.env.NCCL_IB_HCA",
        )
    return Finding("ok", text)


def remedies(backend: str, settings: dict[str, str], nodes: int, ranks: int) -> str:
    """The likeliest first, less those that are in force already."""
    interface = (
        f"cluster.env.{backend.upper()}_SOCKET_IFNAME=<an interface that reaches every node>, "
        "with all TCP ports open between the nodes"
    )
    if backend == "gloo":
        return interface
    switches = {"NCCL_P2P_DISABLE": "for a PCIe bus that breaks copies between GPUs"}
    if ranks > nodes:
        switches["NCCL_NVLS_ENABLE"] = "for NVSwitch without a working fabric manager"
        switches["NCCL_SHM_DISABLE"] = "for a small /dev/shm; better, enlarge it (--shm-size)"
    if nodes > 1:
        switches["NCCL_IB_DISABLE"] = "for InfiniBand or RoCE that is not set up"
    steps = [interface] * (nodes > 1)
    for name, reason in switches.items():
        if settings.get(name) != (value := "1" if name.endswith("DISABLE") else "0"):
            steps.append(f"cluster.env.{name}={value}, {reason}")
    steps.append("cluster.env.NCCL_DEBUG=INFO, to see where NCCL stops")
    return "\n- ".join(["Run the doctor with each in turn, and train with what helps:", *steps])
