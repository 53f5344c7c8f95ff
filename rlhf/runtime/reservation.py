"""Reserves the plan's bundles in one placement group, and binds each to its device."""

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rlhf.errors import InputError, RunError
from rlhf.planning.layout import Layout
from rlhf.planning.nodes import Device
from rlhf.runtime import devices

RESERVE_S = 15
"""The plan saw these resources free, so a longer wait means that another job took them."""


class Reservation:
    """`devices[b]` is what the plan's bundle b holds. On a node, devices rise with b."""

    def __init__(self, layout: Layout, cuda: bool) -> None:
        self.layout = layout
        count = len(layout.nodes)
        self._group = ray.util.placement_group(
            [{"CPU": 1, "GPU": 1} if layout.gpu else {"CPU": 1} for _ in range(count)],
            bundle_label_selector=[{"ray.io/node-id": node.id} for node in layout.nodes],
        )
        self._slots = list(range(count))
        self.devices = [Device()] * count
        try:
            if not self._group.wait(RESERVE_S):
                raise InputError(
                    f"Ray did not grant {count} bundles within {RESERVE_S} s: another job took "
                    f"them. Free now: {ray.available_resources()}"
                )
            if layout.gpu:
                self._bind(cuda)
        except BaseException:
            self.release()
            raise

    def strategy(self, bundle: int) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self._group, self._slots[bundle])

    def release(self) -> None:
        """This also ends every worker on the bundles."""
        ray.util.remove_placement_group(self._group)

    def _bind(self, cuda: bool) -> None:
        probe = ray.remote(num_cpus=0, num_gpus=1, max_retries=0)(devices.probe)
        calls = [
            probe.options(scheduling_strategy=self.strategy(b)).remote(cuda) for b in self._slots
        ]
        try:
            found: list[Device] = ray.get(calls, timeout=300)
        except ray.exceptions.RayError as error:
            raise RunError(f"A reserved GPU cannot be used:\n{error}") from error
        by_node: dict[str, list[int]] = {}
        for bundle, node in enumerate(self.layout.nodes):
            by_node.setdefault(node.id, []).append(bundle)
        for bundles in by_node.values():  # Ray hands a node's GPUs to bundles in any order.
            ordered = sorted(bundles, key=lambda slot: found[slot].order)
            for bundle, slot in zip(bundles, ordered, strict=True):
                self._slots[bundle], self.devices[bundle] = slot, found[slot]
        self._refuse_duplicates()

    def _refuse_duplicates(self) -> None:
        seen: dict[tuple[str, str | None], int] = {}
        for bundle, (node, device) in enumerate(zip(self.layout.nodes, self.devices, strict=True)):
            identity = (device.host, device.uuid) if device.uuid else (node.id, device.id)
            if seen.setdefault(identity, bundle) != bundle:
                raise InputError(
                    f"Bundles {seen[identity]} and {bundle} are both {device.name} on "
                    f"{node.address}, and NCCL refuses two ranks on one GPU. Start Ray with each "
                    "GPU once: check --num-gpus and CUDA_VISIBLE_DEVICES on that node"
                )
