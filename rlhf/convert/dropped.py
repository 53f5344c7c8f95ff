"""Why an option is not in the recipe."""

import re

UNKNOWN = "not known to the converter: check whether the run depends on it"
_REASONS = {
    r"multi_turn|\.agent\.|tool_(config_)?path": "see rollout.tools and docs/agents.md",
    r"^data\.(video|audio)": "only text and images are supported",
    r"^data\.image|multi_modal|vision|limit_images": "see model.train_vision and docs/models.md",
    r"aux_loss|load_balancing": "a run has no load-balancing loss: see algorithm.router_loss_coef",
    r"freeze_moe_router": "routers are always trained",
    r"rollout\.(pipeline_model|expert|data)_parallel_size": (
        "an engine has rollout.tensor_parallel and rollout.expert_parallel"
    ),
    r"router_replay|routing_replay": "the engine's routes are replayed: see model.replay_routes",
    r"dist_checkpointing|mbridge": "every back end reads and writes Hugging Face folders",
    r"micro_batch_size|max_token_len_per_gpu|use_dynamic_bsz|balance_batch": (
        "micro-batches are packed by tokens to fit memory: see actor.micro_batch_tokens"
    ),
    r"(param|optimizer|grad)_offload|free_cache_engine|hybrid_engine|multi_stage_wake_up": (
        "roles swap memory when they do not fit together: see placement.sleep"
    ),
    r"remove_padding|fused_kernel|use_liger|torch_compile|entropy_(from_logits|checkpointing)": (
        "packing and kernels are chosen for you: see actor.compile"
    ),
    r"override_config\.\w*drop": "dropout is always off",
    r"override_config": "change the model's config.json",
    r"dtype$": "see model.dtype, which is bf16 on GPUs",
    r"^critic\.|critic_warmup|critic_ckpt": "a critic exists only with gae, and follows the actor",
    r"^actor_rollout_ref\.ref\.": "the reference follows the actor",
    r"kl_loss_(coef|type)|^algorithm\.kl_": "this KL term is off, or does not use it",
    r"\.clip_ratio$": "verl uses clip_ratio_low and clip_ratio_high in its place",
    r"^algorithm\.(gamma|lam|norm_adv)|clip_ratio_c$": "this advantage or loss does not use it",
    r"use_token_level_loss": "verl has replaced it with loss_agg_mode",
    r"loss_scale_factor": "seq-mean-token-sum-norm divides by rollout.max_new_tokens",
    r"filter_groups\.metric": "groups are filtered by their reward",
    r"filter_groups|gen_batch_size": "only used to work out algorithm.max_refills",
    r"overlong_buffer_cfg\.log": "the length penalty is always logged",
    r"overlong_buffer_cfg": "the length penalty is off",
    r"max_resp_len": "the length penalty counts back from rollout.max_new_tokens",
    r"reward_manager": "there are no managers: argument names say how reward.function is called",
    r"custom_reward_function\.reward_kwargs": "give your function these as default arguments",
    r"sandbox_fusion": "call the sandbox from your reward function",
    r"reward_model\.": "reward.model is the only setting of a reward model here",
    r"rollout_correction|rollout_is": "the one correction is algorithm.importance_cap",
    r"calculate_(log_probs|entropy)": "that is always done",
    r"warmup_steps_ratio": "it needs the number of steps: set actor.warmup_steps",
    r"min_lr|num_cycles": "a schedule falls once, to 0",
    r"lora|(target|exclude)_modules": "model.lora_rank and model.lora_alpha are LoRA's only keys",
    r"val_kwargs\.do_sample": "eval.temperature decides: 0 is greedy",
    r"rollout\.quantization": "set rollout.quantization=fp8, with algorithm.importance_cap",
    r"rollout\.(max_|enable_|enforce_eager|engine_kwargs|cudagraph|disable_log)": (
        "the engine's own option: if it is still needed, put it in rollout.engine_args"
    ),
    r"rollout\.(mode|load_format|layered_summon|checkpoint_engine|update_weights|tensor_model)": (
        "engines are loaded and synced for you: see sync.transport"
    ),
    r"\.qat\.|adam_|z_loss|_bias|capacity|fp8": UNKNOWN,  # These would change what is learnt.
    r"fsdp_config|\.megatron\.|_optimizer_config|\.checkpoint\.": "the back end sets this itself",
    r"^data\.truncation": "long prompts are dropped, so none is cut",
    r"^data\.(train|val)_max_samples": "every row is used: cut the file",
    r"^data\.(return_|val_batch|trust_remote|reward_fn_key)|_workers$|use_shm": "not needed here",
    r"project_name": "export WANDB_PROJECT or MLFLOW_EXPERIMENT_NAME",
    r"experiment_name": "a run is named by run.dir",
    r"default_local_dir": "its value cannot be known: set run.dir",
    r"resume_|default_hdfs_dir": "a start in the same run.dir resumes: see also run.checkpoint_dir",
    r"val_before_train": "a run with data.val always evaluates first",
    r"total_(epochs|training_steps)": "run.steps sets the length",
    r"log_val_generations|(rollout|validation)_data_dir": "samples are saved in run.dir",
    r"profil|nsight": "report.html has a timeline",
    r"^ray_kwargs|^ray_init|^trainer\.(device|use_legacy|use_v1)|nccl_timeout|^hydra\.": (
        "it concerns verl's own start-up"
    ),
}


def reason(key: str) -> str:
    return next((why for pattern, why in _REASONS.items() if re.search(pattern, key)), UNKNOWN)
