"""Which role runs on which bundle, and which node holds each bundle. Pure functions."""

from dataclasses import dataclass

from rlhf.config.modes import needs_engines
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.planning.nodes import Node, ShortOfResources
from rlhf.planning.parallel import fewest_ranks


@dataclass(frozen=True)
class Layout:
    gpu: bool
    """Whether a bundle is a GPU or a CPU slot."""
    nodes: list[Node]
    """The node of each bundle."""
    trainers: dict[str, list[int]]
    """For the actor and each role beside it, the bundle of every rank."""
    replicas: list[list[int]]
    share: int | None = None
    """If replicas span nodes, the bundles that one has on each."""

    def parts(self, bundles: list[int]) -> list[list[int]]:
        """A worker's bundles, node by node."""
        return _cut(bundles, self.share or len(bundles))

    @property
    def rollout_bundles(self) -> set[int]:
        return {bundle for replica in self.replicas for bundle in replica}

    def beside_rollout(self) -> list[str]:
        """The roles that share a bundle with a replica."""
        taken = self.rollout_bundles
        return [role for role, bundles in self.trainers.items() if taken.intersection(bundles)]


def lay_out(config: Config, nodes: list[Node], roles: list[str]) -> Layout:
    """`roles` are those needed beside rollout, of actor, critic, reference and reward."""
    wanted = config.cluster.gpus
    gpu = wanted > 0 if wanted is not None else any(n.gpus + n.busy_gpus for n in nodes)
    room = {node: min(node.gpus, node.cpus) if gpu else node.cpus for node in nodes}
    room = dict(sorted(room.items(), key=lambda item: (-item[1], item[0].address, item[0].id)))
    budget = wanted or sum(room.values())
    size = config.rollout.tensor_parallel
    share = _share(size, list(room.values()))
    fitting = sum(free // share for free in room.values()) * share // size
    actor, replicas = _preset(config, budget if gpu else None, fitting)
    replicas = replicas if needs_engines(config) else []
    if "actor" not in roles:  # Only the replicas' bundles are needed.
        kept = sorted({bundle for replica in replicas for bundle in replica})
        actor, replicas = list(range(len(kept))), [list(map(kept.index, r)) for r in replicas]
    trainers = {}
    for role in roles:
        named = None if role == "actor" else getattr(getattr(config, role), "bundles", None)
        trainers[role] = actor if named is None else _distinct(f"{role}.bundles", named)
    used = {b for bundles in (*trainers.values(), *replicas) for b in bundles}
    if used != set(range(len(used))):
        raise InputError(
            f"The bundles lists use {sorted(used)}: number the bundles from 0, with no gaps"
        )
    if max(len(used), wanted or 0) > sum(room.values()) or len(used) > budget:
        raise _short(config, nodes, gpu, max(len(used), wanted or 0), len(actor), len(replicas))
    if size > 1 and len(replicas) > fitting:
        raise ShortOfResources(
            f"rollout.tensor_parallel={size}: {share} bundles of a replica must fit one node. The "
            f"nodes have room for {list(room.values())[:16]}, so {fitting} of {len(replicas)} "
            "replicas fit",
            len(used),
            gpu,
            {"rollout.bundles": None, "rollout.replicas": fitting},
        )
    parts = [part for replica in replicas if size > 1 for part in _cut(replica, share)]
    homes = _assign(len(used), parts, room)
    order = {node: position for position, node in enumerate(room)}
    ranked = {
        role: sorted(bundles, key=lambda b: (order[homes[b]], b))
        for role, bundles in trainers.items()
    }
    return Layout(gpu, homes, ranked, replicas, share if share < size else None)


def _share(size: int, room: list[int]) -> int:
    """A replica's bundles on one node: all, if a node has room. Engines need equal shares."""
    divisors = (share for share in range(size, 0, -1) if not size % share)
    return next((n for n in divisors if sum(free // n for free in room) * n >= size), size)


def _cut(bundles: list[int], size: int) -> list[list[int]]:
    return [bundles[start : start + size] for start in range(0, len(bundles), size)]


def _preset(config: Config, gpus: int | None, fitting: int) -> tuple[list[int], list[list[int]]]:
    """The bundles of the actor's ranks and of the replicas. Sizes left open fill the GPUs."""
    actor, rollout, size = config.actor, config.rollout, config.rollout.tensor_parallel
    ranks = _count("actor", "ranks", actor.ranks, actor.bundles, 1)
    count = _count("rollout", "replicas", rollout.replicas, rollout.bundles, size)
    split = config.placement.name == "split"
    if gpus is not None:
        if count is None:
            spare = gpus - (ranks or gpus - gpus // 2) if split else ranks or gpus
            count = max(1, min(spare // size, fitting))
        ranks = ranks or max(1, gpus - count * size if split else gpus)
    ranks, count = ranks or fewest_ranks(actor), count or 1
    named = rollout.bundles or []
    free = [b for b in range(ranks + len(named)) if not split or b not in named]
    trainer = _distinct("actor.bundles", actor.bundles or free[:ranks])
    taken = set(trainer) if split else set()
    flat = named or [b for b in range(len(taken) + count * size) if b not in taken][: count * size]
    if size > 1:
        _distinct("rollout.bundles", flat)
    return trainer, _cut(flat, size)


def _count(
    role: str, noun: str, given: int | None, bundles: list[int] | None, size: int
) -> int | None:
    if bundles is None:
        return given
    if not bundles or len(bundles) % size or given not in (None, len(bundles) // size):
        raise InputError(
            f"{role}.bundles={bundles} must list {size} for each of {role}.{noun}"
            + (f"={given}" if given else "")
        )
    return len(bundles) // size


def _distinct(key: str, bundles: list[int]) -> list[int]:
    if not bundles:
        raise InputError(f"{key}=[]: list one bundle for each rank, or unset it")
    if len(set(bundles)) < len(bundles):
        raise InputError(
            f"{key}={bundles} puts two ranks of one NCCL group on one GPU, which NCCL refuses. "
            f"Give each rank its own bundle, such as {list(range(len(bundles)))}"
        )
    return bundles


def _assign(count: int, parts: list[list[int]], room: dict[Node, int]) -> list[Node]:
    """First fit, with the replicas' parts first, since each must stay on one node."""
    placed = {bundle for part in parts for bundle in part}
    singles = [[bundle] for bundle in range(count) if bundle not in placed]
    homes: dict[int, Node] = {}
    left = dict(room)
    for units in (parts, singles):
        candidates = iter(room)
        node = next(candidates)
        for unit in units:
            while left[node] < len(unit):
                node = next(candidates)
            left[node] -= len(unit)
            homes |= dict.fromkeys(unit, node)
    return [homes[bundle] for bundle in range(count)]


def _short(
    config: Config, nodes: list[Node], gpu: bool, needed: int, ranks: int, replicas: int
) -> InputError:
    gpus, cpus = sum(n.gpus for n in nodes), sum(n.cpus for n in nodes)
    usable = sum(min(n.gpus, n.cpus) for n in nodes) if gpu else cpus
    limit, size = config.cluster.gpus, config.rollout.tensor_parallel
    asked = (
        f"placement={config.placement.name} with actor.ranks={ranks}, rollout.replicas={replicas} "
        f"and rollout.tensor_parallel={size}"
    )
    if limit and limit < needed:
        return InputError(f"{asked} needs {needed} GPUs, but cluster.gpus={limit}. Raise it")
    asked = f"cluster.gpus={limit}" if limit == needed else asked
    if not gpu:
        lack = f"{needed} CPUs, but {cpus} are free ({sum(n.busy_cpus for n in nodes)} in use)"
    elif gpus < needed:
        lack = f"{needed} GPUs, but {gpus} are free ({sum(n.busy_gpus for n in nodes)} in use)"
    else:
        lack = f"{needed} GPUs with a free CPU each, but only {usable} of {gpus} GPUs have one"
    if not usable:
        remedy = "Free some" + ", or compute on CPUs with cluster.gpus=0" * gpu
        return ShortOfResources(f"{asked} needs {lack}. {remedy}", needed, gpu, {})
    smaller = {f"{role}.bundles": None for role in ("actor", "critic", "reference", "rollout")}
    sizes = {"actor.ranks": usable, "rollout.replicas": usable, "rollout.tensor_parallel": 1}
    sizes |= {"actor.sequence_parallel": 1} | ({"cluster.gpus": usable} if limit else {})
    others = {"placement.name": "shared", "actor.shard_size": None}
    return ShortOfResources(f"{asked} needs {lack}", needed, gpu, smaller | sizes | others)
