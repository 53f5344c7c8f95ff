"""Estimates GPU memory, and from it chooses micro-batch size, recomputation, KV cache and sleep."""

from collections import Counter
from dataclasses import dataclass

from rlhf.cluster.layout import Layout
from rlhf.cluster.nodes import GIB
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.models import Shape

USABLE = 0.94
PROCESS = 1.2 * GIB
"""A CUDA context with its libraries' workspaces."""
ENGINE = 1.5 * GIB
"""An engine's activations, sampler and CUDA graphs."""
FRAGMENTED = 1.15
"""Micro-batches differ in size, so torch holds more memory than their activations fill."""
HEAD_CHUNK = 2**27
"""Logits computed at once on a GPU."""
REDUCE_BUCKET = 10**8
"""Gradient elements that DeepSpeed reduces at once."""
MICRO_BATCHES = (16384, 12288, 10240, 8192, 7168, 6144, 4096)


@dataclass(frozen=True)
class Memory:
    micro_batch_tokens: int
    gradient_checkpointing: bool
    sleep: bool
    cache_bytes: int = 0
    """The KV cache on each of a replica's GPUs."""
    engine_fraction: float = 0.0
    role_bytes: dict[str, int] | None = None
    """The peak of one rank of each role."""
    bundle_bytes: list[int] | None = None


def choose(
    config: Config, layout: Layout, shapes: dict[str, Shape], dtype: str, compiled: bool
) -> Memory:
    """The fastest settings that fit. Keys that the user set are kept as they are."""
    actor = config.actor
    sleep = bool(config.placement.sleep and layout.beside_rollout())
    sizes = [node.gpu_bytes for node in layout.nodes if layout.gpu and node.gpu_bytes]
    if not sizes:
        return Memory(actor.micro_batch_tokens or 1024, bool(actor.gradient_checkpointing), sleep)
    estimate = _Estimate(config, layout, shapes, 2 if dtype == "bf16" else 4, min(sizes), compiled)
    may_sleep = config.placement.sleep is None and not config.placement.overlap
    options = [
        (tokens, recompute, asleep)
        for asleep in ([False, True] if may_sleep and layout.beside_rollout() else [sleep])
        for recompute in _unless_set(actor.gradient_checkpointing, False, True)
        for tokens in _unless_set(actor.micro_batch_tokens, *MICRO_BATCHES)
    ]
    for option in options:
        if (memory := estimate.fit(*option)) and estimate.peak(memory) <= estimate.usable:
            return memory
    leanest = estimate.fit(*options[-1])
    if estimate.peak(leanest) > 1.15 * estimate.capacity:  # Refuse only what clearly cannot fit.
        raise InputError(estimate.refusal(leanest))
    return leanest


def _unless_set(value: int | None, *choices: int) -> list:
    return list(choices) if value is None else [value]


@dataclass
class _Estimate:
    config: Config
    layout: Layout
    shapes: dict[str, Shape]
    width: int
    """Bytes of a number in the compute type."""
    capacity: int
    compiled: bool

    @property
    def usable(self) -> float:
        return USABLE * self.capacity

    @staticmethod
    def peak(memory: Memory) -> int:
        return max(memory.bundle_bytes or [0])

    def fit(self, tokens: int, recompute: bool, sleep: bool) -> Memory:
        """Memory under these settings, with the KV cache grown into what is left."""
        roles = {role: int(self.rank(role, tokens, recompute)) for role in self.layout.trainers}
        loads = [0.0] * len(self.layout.nodes)
        awake = list(loads)  # What the other roles hold while the engine works.
        for role, bundles in self.layout.trainers.items():
            for bundle in bundles:
                loads[bundle] += roles[role]
                awake[bundle] += 2 * PROCESS if sleep and role != "reward" else roles[role]
        engines = Counter(bundle for replica in self.layout.replicas for bundle in replica)
        room = min((self.usable - awake[b]) / count for b, count in engines.items())
        fixed, cache = self.engine(room, max(engines.values()))
        for bundle, count in engines.items():
            training = loads[bundle] + count * 2 * PROCESS
            loads[bundle] = max(training, awake[bundle] + count * (fixed + cache))
        roles["rollout"] = int(fixed + cache)
        fraction = round(min((fixed + cache) / self.capacity, USABLE), 3)
        return Memory(tokens, recompute, sleep, int(cache), fraction, roles, list(map(int, loads)))

    def engine(self, room: float, neighbours: int) -> tuple[float, float]:
        """Bytes on one GPU of a replica: all but the KV cache, and the cache."""
        rollout, shape = self.config.rollout, self.shapes["actor"]
        size = rollout.tensor_parallel
        fixed = PROCESS + ENGINE + self.width * shape.parameters / size
        token = 2 * shape.layers * max(shape.kv_heads // size, 1) * shape.head_size * self.width
        longest = token * (self.longest + 256)
        if rollout.memory_fraction is not None:
            cache = rollout.memory_fraction * self.capacity - fixed
            if cache < longest:
                raise InputError(
                    f"rollout.memory_fraction={rollout.memory_fraction} leaves no room for the KV "
                    f"cache: a replica needs {(fixed + longest) / GIB:.1f} GiB of each "
                    f"{self.capacity / GIB:.0f} GiB GPU. Raise it, or rollout.tensor_parallel"
                )
            return fixed, cache
        samples = self.config.data.prompts_per_step * rollout.samples_per_prompt
        wanted = longest * max(samples * (1 + rollout.max_staleness) / len(self.layout.replicas), 1)
        least = max(longest, min(wanted, 0.1 * self.capacity / neighbours))
        return fixed, max(least, min(wanted, 0.8 * (room - fixed)))

    @property
    def longest(self) -> int:
        return self.config.data.max_prompt_tokens + self.config.rollout.max_new_tokens

    def rank(self, role: str, tokens: int, recompute: bool) -> float:
        """The peak of one rank."""
        shape, width = self.shapes[role], self.width
        samples = self.config.data.prompts_per_step * self.config.rollout.samples_per_prompt
        tokens = min(max(tokens, self.longest), samples * self.longest)
        tokens //= self.config.actor.sequence_parallel
        layer = tokens * width * (12 * shape.hidden + 4 * shape.intermediate)  # Kept for backward.
        head = 0 if role in ("critic", "reward") else (6 if self.compiled else 14) * HEAD_CHUNK
        if role in ("reference", "reward"):
            return PROCESS + self.frozen(role) + max(layer, head)
        kept = tokens * width * shape.hidden if recompute else FRAGMENTED * layer
        gradients = (4 + 2 * width) * shape.vocabulary * shape.hidden
        buckets = 2 * self.config.sync.bucket_mib * 2**20 * (role == "actor")
        buckets = min(buckets, width * shape.parameters)
        passes = shape.layers * kept + max(layer, head) + gradients
        return PROCESS + self.state(role) + buckets + passes

    def gathered(self, shape: Shape) -> float:
        """What a sharded model holds whole during a pass: embeddings and two layers."""
        return 2 * self.width * (shape.vocabulary * shape.hidden + shape.parameters / shape.layers)

    def frozen(self, role: str) -> float:
        shape, ranks = self.shapes[role], len(self.layout.trainers[role])
        whole = self.width * shape.parameters
        if role == "reward" or not shards_reference(self.config, ranks):
            return whole
        return self.gathered(shape) + (0 if self.config.reference.offload else whole / ranks)

    def state(self, role: str) -> float:
        """Parameters, and 16 bytes for each trained one: fp32 copy, gradient and two moments."""
        actor, shape = self.config.actor, self.shapes[role]
        shards = actor.shard_size or len(self.layout.trainers[role])
        trained = shape.parameters
        if role == "actor" and (rank := self.config.model.lora_rank):
            trained = rank * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
        optimizer = 0 if actor.offload else 16 * trained / shards
        weights = self.width * shape.parameters
        if actor.backend == "fsdp":
            frozen = 0 if actor.offload else self.width * (shape.parameters - trained) / shards
            return optimizer + frozen + self.gathered(shape)
        buckets = 6 * min(REDUCE_BUCKET, trained)
        if actor.zero_stage == 2:
            return optimizer + weights + buckets
        return (
            optimizer + buckets + self.gathered(shape) + (0 if actor.offload else weights / shards)
        )

    def refusal(self, memory: Memory) -> str:
        roles, actor = memory.role_bytes or {}, self.config.actor
        parts = ", ".join(f"{role} {size / GIB:.0f}" for role, size in roles.items())
        remedies = ["more GPUs"]
        if roles["rollout"] > self.usable:
            weights = self.width * self.shapes["actor"].parameters
            size = 2 ** int(weights / (0.7 * self.capacity)).bit_length()
            remedies.append(f"rollout.tensor_parallel={size}")
        if actor.backend == "deepspeed" and actor.zero_stage == 2:
            remedies.append("actor.zero_stage=3")
        remedies += ["actor.offload=true"] * (not actor.offload)
        remedies += ["reference.offload=true"] * ("reference" in roles)
        remedies += ["placement.sleep=true"] * bool(
            not memory.sleep and self.layout.beside_rollout()
        )
        remedies += ["model.lora_rank=16"] * (not self.config.model.lora_rank)
        return (
            f"model.path={self.config.model.path} ({self.shapes['actor'].parameters / 1e9:.1f}B "
            f"parameters) does not fit: a GPU has {self.capacity / GIB:.0f} GiB and would need "
            f"about {self.peak(memory) / GIB:.0f} ({parts}). Try {', '.join(remedies)}"
        )


def shards_reference(config: Config, ranks: int) -> bool:
    """The reference is sharded when the actor's parameters are, or to be offloaded."""
    sharded = config.actor.backend == "fsdp" or config.actor.zero_stage == 3
    return config.reference.offload or (sharded and ranks > 1)
