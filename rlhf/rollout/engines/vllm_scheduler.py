"""vLLM's scheduler, with a short cut for requests that only need one more token.

vLLM spends about 28 microseconds of Python on each token, so with hundreds of replies from a small
model the GPU waits for it. Whatever takes a decision is left to vLLM: admission, a new block of the
cache, preemption, and the end of a reply.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import vllm
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request, RequestStatus

HELD_TOKENS = 64
"""A reply's tokens leave the engine's process this many at a time, and at its end.

A request that is searched for stop strings asks for fewer, with its `stream_interval`.
"""
KNOWN_VERSION = "0.32."
CHANGED_FIELDS = {
    Scheduler: "running prev_step_scheduled_req_ids",
    Request: "num_computed_tokens num_in_flight_tokens num_output_placeholders",
}
"""vLLM's private state that the short cut writes. Under another name, it would go stale."""


def create(vllm_config: Any, kv_cache_config: Any, **arguments: Any) -> Any:
    """The short cut where it applies, and otherwise vLLM's own scheduler."""
    chosen = ShortCut
    if reason := _why_stock(vllm_config, kv_cache_config):
        print(f"rlhf leaves scheduling to vLLM, which is slower for small models: {reason}")
        chosen = AsyncScheduler if vllm_config.scheduler_config.async_scheduling else Scheduler
    return chosen(vllm_config=vllm_config, kv_cache_config=kv_cache_config, **arguments)


def _why_stock(config: Any, cache: Any) -> str | None:
    """The short cut knows one version of vLLM, one kind of cache, and one token a step."""
    if not vllm.__version__.startswith(KNOWN_VERSION):
        return f"this is vLLM {vllm.__version__}, not {KNOWN_VERSION}x"
    for owner, names in CHANGED_FIELDS.items():
        if missing := sorted(set(names.split()) - set(owner.__init__.__code__.co_names)):
            return f"its {owner.__name__} has no {missing[0]}"
    caches = [type(group.kv_cache_spec) for group in cache.kv_cache_groups]
    obstacles = {
        "the cache is not that of full attention alone": caches != [FullAttentionSpec],
        "speculative decoding is on": config.speculative_config,
        "the cache is transferred": config.kv_transfer_config,
        "routes are reported": config.aux_output_config.enabled,
        "the model takes images": config.model_config.is_multimodal_model,
        "the model is in a pipeline": config.parallel_config.pipeline_parallel_size > 1,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


class _Reply:
    def __init__(self, request: Any, longest: int) -> None:
        self.request, self.stop_tokens = request, request.sampling_params.all_stop_token_ids
        self.near_end = min(request.num_prompt_tokens + request.max_tokens, longest) - 2
        self.held_tokens = request.sampling_params.stream_interval or HELD_TOKENS
        self.ids: list[int] = []
        self.logprobs: list[float] = []

    def hand_over(self, output: Any) -> None:
        """Put the held tokens before those of `output`. Their ranks, which nobody reads, are 0."""
        output.new_token_ids = self.ids + output.new_token_ids
        ids = np.array(output.new_token_ids)
        logprobs = np.append(self.logprobs, output.new_logprobs.logprobs)
        output.new_logprobs = LogprobsLists(ids[:, None], logprobs[:, None], np.zeros_like(ids))
        self.ids, self.logprobs = [], []


class ShortCut(AsyncScheduler):
    running: list[Any]

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._replies: dict[str, _Reply] = {}
        self._last_step: dict[str, int] = {}

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        self._replies[request.request_id] = _Reply(request, self.max_model_len)

    def schedule(self, *args: Any, **options: Any) -> Any:
        if self._nothing_competes():
            everyone, self.running = self.running, []
            steady: list[Any] = []
            for request in everyone:
                name, position = request.request_id, request.num_computed_tokens
                within = position % self.block_size and position < self._replies[name].near_end
                (steady if within and name in self._last_step else self.running).append(request)
            step = super().schedule(*args, **options)
            self.running = everyone
            self._add_one_token(steady, step)
        else:
            step = super().schedule(*args, **options)
        self._last_step = step.num_scheduled_tokens
        for name in step.finished_req_ids:
            del self._replies[name]
        return step

    def _nothing_competes(self) -> bool:
        """Every request can have its token and a new block, so none is admitted or preempted."""
        running, waiting = self.get_request_counts()
        blocks = self.kv_cache_manager.block_pool.get_num_free_blocks()
        return (
            not waiting
            and self.pause_state == PauseState.UNPAUSED
            and running <= min(blocks, self.max_num_scheduled_tokens)
            and not any(request.is_prefill_chunk for request in self.running)
        )

    def _add_one_token(self, requests: list[Any], step: Any) -> None:
        names, known = [request.request_id for request in requests], step.scheduled_cached_reqs
        step.num_scheduled_tokens.update(dict.fromkeys(names, 1))
        step.total_num_scheduled_tokens += len(names)
        self.prev_step_scheduled_req_ids.update(() if self.use_v2_model_runner else names)
        known.req_ids += names
        known.new_block_ids += [None] * len(names)
        for request in requests:
            position = request.num_computed_tokens
            known.num_computed_tokens.append(position)
            known.num_output_tokens.append(position + 1 - request.num_prompt_tokens)
            request.num_computed_tokens += 1
            request.num_in_flight_tokens += 1
            request.num_output_placeholders += 1

    def update_from_output(self, step: Any, result: Any) -> Any:
        logprobs = result.logprobs.logprobs[:, 0].tolist() if result.logprobs else []
        rest = {}
        for name, count in step.num_scheduled_tokens.items():
            reply, row = self._replies.get(name), result.req_id_to_index[name]
            if reply and self._goes_on(reply, ids := result.sampled_token_ids[row]):
                reply.request.num_in_flight_tokens -= count
                reply.request.num_output_placeholders -= 1
                reply.request.append_output_token_ids(ids[0])
                reply.ids += ids
                reply.logprobs.append(logprobs[row])
            else:
                rest[name] = count
        clients = super().update_from_output(replace(step, num_scheduled_tokens=rest), result)
        for client in clients.values():
            for output in client.outputs:
                if output.new_token_ids:
                    self._replies[output.request_id].hand_over(output)
        return clients

    @staticmethod
    def _goes_on(reply: _Reply, ids: list[int]) -> bool:
        request = reply.request
        return (
            len(ids) == 1
            and ids[0] not in reply.stop_tokens
            and len(reply.ids) < reply.held_tokens - 1
            and request.num_computed_tokens < reply.near_end
            and request.status is RequestStatus.RUNNING
            and not request.num_stale_output_tokens
        )
