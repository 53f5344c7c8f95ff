"""vLLM's ranks on a GPU: they run bursts, take log-probs in one pass, and may draft tokens."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker import gpu_worker
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from rlhf.rollout.engines.drafts import Drafts
from rlhf.rollout.engines.vllm_scheduler import Burst, joined


@dataclass
class _BurstOutput(AsyncModelRunnerOutput):
    rounds: list[AsyncModelRunnerOutput]

    def get_output(self) -> ModelRunnerOutput:
        return joined([output.get_output() for output in self.rounds])


class Worker(gpu_worker.Worker):
    def init_device(self) -> None:
        logprob.compute_token_logprobs = token_logprobs
        super().init_device()

    def execute_model(self, scheduler_output: Any) -> Any:
        self._step = scheduler_output
        return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """The GPU keeps each request's last token and position, so no round waits for another."""
        rounds = [super().sample_tokens(grammar_output)]
        if not isinstance(self._step, Burst) or rounds[0] is None:  # None follows an error.
            return rounds[0]
        for step in self._step.later_rounds():
            super().execute_model(step)
            rounds.append(super().sample_tokens(None))
        return _BurstOutput(rounds)


class DraftingWorker(Worker):
    """For `rollout.speculative_tokens`. vLLM checks the drafts, so they change no distribution."""

    def init_device(self) -> None:
        super().init_device()
        runner = self.model_runner
        runner.speculator = _Speculator(self.vllm_config, self.device, runner.req_states)


class _Speculator(NgramGPUSpeculator):
    def __init__(self, config: Any, device: torch.device, requests: Any) -> None:
        super().__init__(config, device, requests)
        self._drafts = Drafts(requests.all_token_ids.gpu, self.num_speculative_steps)

    def propose(self, input_batch: Any, *_: Any, **__: Any) -> Tensor:
        rows = input_batch.idx_mapping
        return self._drafts.propose(rows, self.req_states.total_len.gpu[rows])


def token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """As vLLM's function, which reads a row twice and in steps too small to hide their latency."""
    normalisers = logits.new_empty(len(logits), 1, dtype=torch.float32)
    _log_sum_exp[(len(logits),)](
        normalisers, logits, logits.stride(0), logits.shape[1], block=16384, num_warps=16
    )
    return logits.gather(1, token_ids.long()) - normalisers


@triton.jit
def _log_sum_exp(out, logits, stride, width, block: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    largest, total = -1e30, 0.0  # Finite, since top-k and top-p fill whole blocks with -inf.
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        values = tl.load(logits + row * stride + columns, columns < width, float("-inf"))
        values = values.to(tl.float32)
        now = tl.maximum(largest, tl.max(values))
        total = total * tl.exp(largest - now) + tl.sum(tl.exp(values - now))
        largest = now
    tl.store(out + row, largest + tl.log(total))
