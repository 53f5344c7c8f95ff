"""An engine takes long to start, so each run checks several things."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

LOOPS = Path(__file__).parent / "loops.py"
GAP = 1e-4
STOPS = "rollout.stop=[a,e,i,o,u,y]", "rollout.max_new_tokens=40"
each_engine = pytest.mark.parametrize(
    "engine", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]
)


def assert_on_policy(result):
    assert [row["sync/version"] for row in result.steps] == [1, 2, 3]
    assert all(row["rollout/logprob_gap"] < GAP for row in result.steps), result.steps


def errors(path, sample):
    """For each token, how far the engine's log-prob is from that of the model at `path`."""
    ids, logprobs = torch.tensor(sample["ids"]), torch.tensor(sample["rollout_logprobs"])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(path)(ids[None, :-1]).logits[0]
    expected = (logits / 0.6).log_softmax(-1).gather(1, ids[1:, None])[-len(logprobs) :, 0]
    return (expected - logprobs).abs()


@each_engine
def test_deepspeed_trains_through_sleep_and_the_death_of_the_engine(train_on, engine):
    result = train_on(engine, "placement.sleep=true", *STOPS, f"run.loop={LOOPS}:kill_engine")
    assert_on_policy(result)
    samples = [sample for step in (1, 2, 3) for sample in result.samples(step)]
    assert not any(set(sample["completion"]) & set("aeiouy") for sample in samples)
    assert "rollout replica 0" in result.output and result.output.count("Replacing it") == 1


@each_engine
def test_two_fsdp_ranks_sync_to_two_engine_ranks(train_on, engine, wordy_model):
    result = train_on(
        engine,
        "actor.backend=fsdp",
        "actor.ranks=2",
        f"sync.transport={'ray' if engine == 'vllm' else 'gloo'}",
        "rollout.max_new_tokens=64",
        f"run.loop={LOOPS}:interrupt_then_drop",
        ranks=2,
        expect=1,
    )
    assert "rollout replica 0" in result.output, result.output
    assert "the actor sent no model.layers.1.self_attn.k_proj.weight" in result.output
    assert_on_policy(result)

    interrupted = 0
    for sample in json.loads((result.folder / "interrupted.json").read_text()):
        old, new = errors(wordy_model, sample), errors(result.folder / "updated", sample)
        before = int((old < GAP).cumprod(0).sum())
        assert (new[before:] < GAP).all()
        if 0 < before < len(old):
            interrupted += 1
            assert old[before:].mean() > 100 * GAP, "stale weights would not show"
    assert interrupted


@pytest.mark.vllm
def test_dapo_runs_a_step_ahead_on_two_ranks(train_on):
    result = train_on("vllm", "algorithm=dapo", "rollout.max_staleness=1", *STOPS, ranks=2)
    assert [row["sync/version"] for row in result.steps] == [1, 2, 3]
    assert result.steps[0]["rollout/logprob_gap"] < GAP
    assert [row["rollout/staleness_max"] for row in result.steps] == [0, 1, 1]
