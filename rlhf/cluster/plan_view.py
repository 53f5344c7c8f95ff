"""The plan as `plan.json` and as a table."""

from typing import Any

from rlhf.cluster.devices import Device
from rlhf.cluster.nodes import GIB
from rlhf.cluster.plan import Plan

PROOFS = "bucket checksums, every name loaded, version, emptied prefix cache, start-up digests"


def as_dict(plan: Plan, devices: list[Device] | None = None) -> dict[str, Any]:
    layout, memory = plan.layout, plan.memory
    bundles: list[dict[str, Any]] = [
        {
            "bundle": number,
            "node": node.address,
            "node_id": node.id,
            "device": devices[number].name if devices else "gpu" if layout.gpu else "cpu",
            "roles": [],
            "estimated_gib": memory.bundle_bytes and round(memory.bundle_bytes[number] / GIB, 1),
        }
        for number, node in enumerate(layout.nodes)
    ]
    for role, members in layout.trainers.items():
        for rank, bundle in enumerate(members):
            bundles[bundle]["roles"].append(f"{role} {rank}")
    for number, members in enumerate(layout.replicas):
        for rank, bundle in enumerate(members):
            name = f"rollout {number}" + f".{rank}" * (len(members) > 1)
            bundles[bundle]["roles"].append(f"{name} ({plan.transports[number]})")
    return {
        "device": plan.device,
        "dtype": plan.dtype,
        "engine": plan.engine,
        "overlap": plan.overlap,
        "sleep": memory.sleep,
        "micro_batch_tokens": memory.micro_batch_tokens,
        "gradient_checkpointing": memory.gradient_checkpointing,
        "compile": plan.compile,
        "proofs": PROOFS,
        "transports": plan.transports,
        "roles": layout.trainers | {"rollout": layout.replicas},
        "estimated_gib": {r: round(b / GIB, 1) for r, b in (memory.role_bytes or {}).items()},
        "bundles": bundles,
    }


def as_text(plan: Plan, devices: list[Device] | None = None) -> str:
    facts = as_dict(plan, devices)
    rows = [["node", "bundle", "device", "est. GiB", "roles and ranks (transport)"]]
    for b in facts["bundles"]:
        cells = b["node"], b["bundle"], b["device"], b["estimated_gib"] or "-"
        rows.append([*map(str, cells), ", ".join(b["roles"])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    turns = "take turns" + " and swap memory" * plan.memory.sleep
    extras = ", recomputed" * plan.memory.gradient_checkpointing + ", compiled" * plan.compile
    lines = [
        f"Plan: {plan.engine} engine, {plan.dtype} on {plan.device}; generation and training "
        f"{'overlap' if plan.overlap else turns}; micro-batches of "
        f"{plan.memory.micro_batch_tokens} tokens{extras}",
        *table,
        f"  Sync proof: {PROOFS}",
    ]
    if plan.layout.gpu and plan.device == "cpu":
        lines.append("  Ray counts GPUs, but nvidia-smi finds none: every role computes on CPUs")
    return "\n".join(lines)
