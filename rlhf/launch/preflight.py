"""Everything that can be checked before a cluster is touched or a model is loaded."""

import hashlib
import math
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray

from rlhf import data, rewards
from rlhf.agents.player import Player
from rlhf.algorithms.algorithm import Algorithm
from rlhf.algorithms.objective import try_loss
from rlhf.config import mixture
from rlhf.config.modes import PAIRED, needs_trainer, only_evaluates
from rlhf.config.schema import Config
from rlhf.data import examples
from rlhf.data.turns import Marker
from rlhf.errors import InputError
from rlhf.feeds import replay
from rlhf.launch import hub
from rlhf.launch.adapters import CONFIG, Adapter
from rlhf.models import Shape, Source
from rlhf.planning.plan import Plan
from rlhf.plugins import load_function, require, with_args
from rlhf.reporting import check_loggers
from rlhf.rollout.curriculum import Curriculum

KINDS = {"actor": "policy", "reference": "policy", "critic": "body", "reward": "classifier"}


@dataclass
class Models:
    """The run's models by role, as far as their configs describe them. That is enough to plan."""

    sources: dict[str, Source]
    snapshots: dict[str, hub.Snapshot]
    """For the roles whose model is on the hub. Their sources hold no weights yet."""
    shapes: dict[str, Shape]
    adapters: dict[str, Adapter]
    """For the roles whose model is one. Nor do their sources, and `snapshots` has their bases."""

    def without_tokenizer(self) -> Source | None:
        files = "tokenizer*", "vocab*", "*.model", "*.tiktoken"
        for source in self.sources.values():
            if not any(next(Path(source.path).glob(pattern), None) for pattern in files):
                return source
        return None


@dataclass
class Task:
    """The checked inputs of a run."""

    algorithm: Algorithm
    loop: Callable[..., None]
    models: Models
    tokenizer: Any
    data: data.Data
    steps: int
    """`run.steps`, or what `data.epochs` comes to."""
    preview: str
    identity: dict[str, Any]
    """What a resume must not change."""
    digests: dict[str, str]
    """Of what can be edited with no change to a key, so that a resume can tell."""
    worker_files: list[str]
    """Local paths that workers will open."""


def describe_models(config: Config, say: Callable[[str], None], earlier: dict[str, Any]) -> Models:
    """`earlier` is the identity of the run to resume, if any. Hub models keep its commits."""
    sources = _sources(config)
    snapshots: dict[str, hub.Snapshot] = {}
    adapters: dict[str, Adapter] = {}
    for source in dict.fromkeys(sources.values()):
        roles = [role for role in sources if sources[role] == source]
        if adapter := Adapter.at(source, earlier):
            adapters |= dict.fromkeys(roles, adapter)
            snapshots |= dict.fromkeys(roles, adapter.snapshot) if adapter.snapshot else {}
            sources |= dict.fromkeys(roles, replace(source, path=adapter.description()))
        elif hub.is_name(source.path):
            commit = earlier.get(_commit_key(source.path))
            snapshot = hub.Snapshot.resolve(source.key, source.path, commit)
            snapshots |= dict.fromkeys(roles, snapshot)
            sources |= dict.fromkeys(roles, replace(source, path=snapshot.description()))
        elif config.run.dry and Path(source.path).is_dir() and not hub.has_weights(source.path):
            say(f"{source.key}={source.path} holds no weights: enough to plan, but not to run")
        else:
            source.check_weights()
    shapes = {role: source.shape(KINDS[role]) for role, source in sources.items()}
    if sources["actor"].rope_override():
        say("The run's limits pass the model's original context, so LongRoPE's long factors hold")
    return Models(sources, snapshots, shapes, adapters)


def has_other_commits(models: Models, earlier: dict[str, Any]) -> bool:
    """A run from before commits were recorded knows its models by name alone."""
    snapshots = models.snapshots.values()
    return any(earlier.get(_commit_key(s.name), s.commit) != s.commit for s in snapshots)


def check(config: Config, models: Models, say: Callable[[str], None]) -> Task:
    loop = with_args(_load_loop(config.run.loop), config.args)
    check_loggers(config.run.loggers)
    if config.model.lora_rank and needs_trainer(config):
        require("peft", "model.lora_rank", "lora")
    trainers = [role for role in models.sources if role != "reward" and needs_trainer(config)]
    if unknown := sorted(config.run.profile.keys() - trainers):
        raise InputError(f"run.profile.{unknown[0]}: this run can trace {trainers}")
    algorithm = Algorithm(config.algorithm, config.args)
    tokenizer = models.sources["actor"].tokenizer()
    _check_models(models.sources, tokenizer)
    if config.run.dry and algorithm.own_loss:
        try_loss(algorithm)
    if algorithm.supervised:
        loaded, steps, preview = _check_examples(config, models.sources["actor"], tokenizer, say)
    elif config.rollout.replay is not None:
        loaded = data.Data(data.Prompts([], np.empty(0, int)), None, [])
        steps, loaded.train.fingerprint, loaded.has_images = replay.check(config, tokenizer)
        say(f"Replaying {config.rollout.replay}: no data is read, and nothing generated or scored")
        preview = f"{steps} steps would be replayed"
    else:
        loaded, steps, preview = _check_prompts(config, models.sources["actor"], tokenizer, say)
    if any(step > steps for own in config.run.profile.values() for step in own):
        raise InputError(f"run.profile names a step after the run's last, which is {steps}")
    models = _with_images(config, models, loaded.has_images)
    template = data.Renderer(tokenizer, config.data).template
    if config.data.raw and models.sources["actor"].scores:  # Its export must read plain text too.
        template = ""
    identity = _identity(config, models, loaded) | {"data.chat_template": template}
    digests, files = _digests(config, loaded), _files(config, models)
    return Task(
        algorithm, loop, models, tokenizer, loaded, steps, preview, identity, digests, files
    )


def _check_prompts(
    config: Config, source: Source, tokenizer: Any, say: Callable[[str], None]
) -> tuple[data.Data, int, str]:
    """Gives the data, the steps to take, and a preview."""
    configs, stop_tokens = mixture.by_source(config), source.stop_tokens(tokenizer)
    if config.data.curriculum:
        Curriculum(config)
    renderers, parts = {}, {}
    for name, own in configs.items():
        player = Player(own, tokenizer, stop_tokens, source)
        player.check(say)
        renderers[name], check_answer = player.renderer, rewards.answer_check(own.reward)
        parts[name] = data.load(own.data, player.renderer, own.run.seed, check_answer, own.args)
        if own.rollout.agent and parts[name].has_images:
            raise InputError(f"{player.key}: its endpoint takes no images. Use rollout.environment")
    sharing_val = [name for name in configs if configs[name].data.val is config.data.val]
    loaded = data.mix(parts, mixture.weights(config), sharing_val if config.data.val else [])
    steps, previews = _steps(config, loaded, say), []
    for name, part in parts.items():
        own, renderer = configs[name], renderers[name]
        first = (part.val if part.val and only_evaluates(config) else part.train)[0]
        converses = bool(own.rollout.played_by and not own.rollout.episode)
        renderer.fill_in(first)
        ids = first.image_tokens.collapsed(first.ids) if first.image_tokens else first.ids
        for prompt in (first, part.unanswered):
            if prompt is not None and own.reward.function is not None:
                facts = tokenizer.eos_token or "", steps, own.rollout.gives_reward, own.args
                rewards.check(own.reward, prompt, renderer.text(prompt.content), *facts, converses)
        heading = f"The first prompt ({first.origin}), with the answer {first.answer!r}:"
        previews.append(f"{heading}\n{tokenizer.decode(ids)}")
    return loaded, steps, "\n".join(previews)


def _check_examples(
    config: Config, source: Source, tokenizer: Any, say: Callable[[str], None]
) -> tuple[data.Data, int, str]:
    renderer, name = data.Renderer(tokenizer, config.data, None, source), config.algorithm.name
    marker = Marker(renderer, source.stop_tokens(tokenizer), source.pad_token())
    loaded = examples.load(name, marker, config.run.seed, config.args)
    first = cast(examples.Example, (loaded.train or cast(data.Prompts, loaded.val))[0])
    preview = f"The first row ({first.origin}), with what is trained on in [[ ]]:"
    preview += f"\n{first.shown(tokenizer, source.scores)}"
    return loaded, _steps(config, loaded, say), preview


def _steps(config: Config, loaded: data.Data, say: Callable[[str], None]) -> int:
    """Tell what was found in the data. Gives `run.steps`, or what `data.epochs` comes to."""
    for note in loaded.notes:
        say(note)
    steps = config.run.steps
    if config.data.epochs is not None:
        steps = math.ceil(config.data.epochs * len(loaded.train) / config.data.prompts_per_step)
    if not steps and loaded.val is None and not config.run.dry:
        raise InputError("run.steps=0 only evaluates, which needs data.val")
    return steps


def _with_images(config: Config, models: Models, images: bool) -> Models:
    """The models, told whether they will get images. A reward model reads only the text."""
    if not images:
        if config.model.train_vision or config.model.processor_args:
            raise InputError("model.train_vision and model.processor_args need prompts with images")
        return models
    sources, shapes = dict(models.sources), dict(models.shapes)
    for role in sources.keys() - {"reward"}:
        sources[role] = source = replace(sources[role], images=True)
        shapes[role] = source.shape(KINDS[role])
        if source.processor().blank != sources["actor"].processor().blank:
            raise InputError(
                f"{source.key}={source.path} gives images other tokens than model.path"
            )
    return replace(models, sources=sources, shapes=shapes)


def check_engine(config: Config, plan: Plan) -> None:
    if config.actor.backend == "megatron" and "actor" in plan.layout.trainers:
        require("megatron", "actor.backend=megatron", "megatron")
    if plan.engine not in ("transformers", "none"):
        require(plan.engine, f"rollout.engine={config.rollout.engine}", plan.engine)
    if config.sync.ray_backend == "nixl":
        require("nixl", "sync.ray_backend=nixl", "ray-transport")
    elif "ray" in plan.transports and plan.device == "cuda":
        require("cupy", "sync.transport=ray", "ray-transport")


def _load_loop(spec: str) -> Callable[..., None]:
    loop = load_function(spec, "run.loop")
    if loop.__module__.startswith("rlhf_user_"):  # So that it can send its functions to workers.
        ray.cloudpickle.register_pickle_by_value(sys.modules[loop.__module__])
    return loop


def _sources(config: Config) -> dict[str, Source]:
    """With LoRA, the actor without its adapters is the reference."""
    model, algorithm = config.model, Algorithm(config.algorithm)
    paths: dict[str, str | None] = {"actor": None}
    trains = needs_trainer(config)
    if trains and algorithm.needs_critic:
        paths["critic"] = config.critic.path
    if trains and algorithm.needs_reference and (config.reference.path or not model.lora_rank):
        paths["reference"] = config.reference.path
    if config.reward.model and config.rollout.replay is None:
        paths["reward"] = config.reward.model
    keys = {"critic": "critic.path", "reference": "reference.path", "reward": "reward.model"}
    longest = config.data.max_prompt_tokens + config.rollout.max_new_tokens
    return {
        role: Source(
            keys[role] if path else "model.path",
            path or model.path,
            model.trust_remote_code,
            longest * (role != "reward"),
            model.processor_args,
            scores=config.algorithm.name == "reward_model",
        )
        for role, path in paths.items()
    }


def _check_models(sources: dict[str, Source], tokenizer: Any) -> None:
    for role, source in sources.items():
        reads_ids = role in ("critic", "reference") and source.key != "model.path"
        if reads_ids and source.tokenizer().get_vocab() != tokenizer.get_vocab():
            raise InputError(
                f"{source.key}={source.path} has another vocabulary than model.path, so it "
                "cannot read the policy's tokens. Use a model of the same family"
            )
    if "reward" in sources and (labels := sources["reward"].config().num_labels) > 2:
        raise InputError(f"reward.model has {labels} labels: use a model with one score or two")


def fit_context(config: Config, models: Models, say: Callable[[str], None]) -> Config:
    """The config, with `data.max_prompt_tokens` lowered to what the models can read."""
    contexts = [shape.context for role, shape in models.shapes.items() if role != "reward"]
    context, new = min(filter(None, contexts), default=None), config.rollout.max_new_tokens
    if context is None or config.data.max_prompt_tokens + new <= context:
        return config
    if new >= context:
        raise InputError(
            f"rollout.max_new_tokens={new} leaves no room for a prompt in the model's context of "
            f"{context} tokens. Lower it"
        )
    say(f"The model reads {context} tokens, so data.max_prompt_tokens is {context - new}")
    return replace(config, data=replace(config.data, max_prompt_tokens=context - new))


def _identity(config: Config, models: Models, loaded: data.Data) -> dict[str, Any]:
    identity = {f"algorithm.{name}": value for name, value in asdict(config.algorithm).items()}
    for role, key in (("actor", "model"), ("critic", "critic"), ("reference", "reference")):
        identity[f"{key}.path"] = _fingerprint(models, role) if role in models.sources else None
    identity |= {_commit_key(s.name): s.commit for s in models.snapshots.values()}
    shaping = "prompt_key answer_key system_prompt prompt_template raw chat_template_args shuffle"
    shaping += " hidden_columns tsv_quoting image_key" + " chosen_key rejected_key" * (
        config.algorithm.name in PAIRED
    )
    for source, own in mixture.by_source(config).items():
        section = f"data.sources.{source}" if source else "data"
        identity |= {f"{section}.{name}": getattr(own.data, name) for name in shaping.split()}
    return identity | {
        "model.lora_rank": config.model.lora_rank,
        "model.lora_alpha": config.model.lora_alpha,
        "model.train_vision": config.model.train_vision,
        "model.processor_args": config.model.processor_args,
        "data.train": loaded.train.fingerprint,
        "run.seed": config.run.seed,
    }


def _commit_key(name: str) -> str:
    return f"commit of {name}"


def _fingerprint(models: Models, role: str) -> str:
    """A hub model is known by its name; a folder, which may move, by samples of its weights."""
    adapter, snapshot = models.adapters.get(role), models.snapshots.get(role)
    path = (adapter.base if adapter else models.sources[role]).path
    whole = snapshot.name if snapshot else _sampled(path)
    return f"{whole} and the adapter with {_sampled(adapter.name)}" if adapter else whole


def _sampled(path: str) -> str:
    digest = hashlib.sha256()
    for file in sorted(
        [*Path(path).glob("*.safetensors"), *Path(path).glob("*.bin"), *Path(path).glob(CONFIG)]
    ):
        with file.open("rb") as weights:
            for part in range(16):
                weights.seek(file.stat().st_size * part // 16)
                digest.update(weights.read(2**16))
    return f"weights {digest.hexdigest()[:16]}"


def _digests(config: Config, loaded: data.Data) -> dict[str, str]:
    digests = {
        file: hashlib.sha256(Path(file).expanduser().read_bytes()).hexdigest()
        for file in _code_files(config, config.run.loop, config.data.curriculum or "")
    }
    return digests | ({} if loaded.val is None else {"data.val": loaded.val.fingerprint})


def _code_files(config: Config, *more_specs: str) -> list[str]:
    """The user's Python files that workers import, and those of `more_specs`."""
    specs, of_rewards = [config.algorithm.loss, config.algorithm.advantage, *more_specs], []
    for own in mixture.by_source(config).values():
        rollout = own.rollout
        specs += filter(None, (rollout.episode, rollout.environment, rollout.agent, *rollout.tools))
        of_rewards += rewards.files(own.reward) if own.reward.function else []
    files = [file for spec in specs if (file := spec.rpartition(":")[0]).endswith(".py")]
    return [*files, *of_rewards]


def _files(config: Config, models: Models) -> list[str]:
    files = _code_files(config)
    bases = models.sources | {role: adapter.base for role, adapter in models.adapters.items()}
    folders = [source.path for role, source in bases.items() if role not in models.snapshots]
    folders += [adapter.name for adapter in models.adapters.values()]
    if (config.data.chat_template or "").endswith(".jinja"):
        files.append(str(config.data.chat_template))
    return [*files, *folders]
