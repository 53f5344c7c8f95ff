"""Each way in which a sync can go wrong stops the run, and names the replica."""

import re

import harness
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rlhf.sync import buckets

FAULTS = f"{harness.PLUGINS}/sync_faults.py"


@pytest.fixture(scope="module")
def faulty(cluster, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    settings = f"run.loop={FAULTS}:each_fault", "rollout.replicas=2", "run.steps=3"
    return harness.train(folder, *small, *settings, "sync.bucket_mib=0.1", expect=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dropped", r"replica \d .*sent no model.layers.1.self_attn.k_proj.weight"),
        ("renamed", r"replica \d .*sent no model.layers.0.self_attn.v_proj"),
        ("reshaped", r"replica \d .*sent no model.layers.0.self_attn.q_proj.* \[128, 128\]"),
        ("missed update", r"replica \d .*have had 0 updates, but the run has made 1"),
        ("ignored", "replica 1 .*loader did not write model.layers.0.mlp.up_proj"),
        ("flip", "replica 1 .*checksum is wrong"),
        ("nothing", "replica 1 .*delivered nothing"),
        ("changed weights", r"replica \d .*differ from those that it loaded from disk"),
    ],
)
def test_a_fault_is_an_error(faulty, fault, message):
    assert re.search(f"rollout {message}", torch.load(faulty.folder / "errors.pt")[fault])


def test_the_driver_calls_each_worker_once_however_many_buckets_there_are(faulty):
    calls, count = torch.load(faulty.folder / "errors.pt")["calls"]
    assert calls == ["send", "sync", "sync"] and count > 5


def test_a_skipped_sync_ends_the_run(faulty):
    assert re.search(
        r"error: rollout replica \d .*version 1, .* version 2: a sync was", faulty.output
    )
    assert not (faulty.folder / "model").exists()


@pytest.mark.slow
def test_a_receiver_that_raises_between_buckets_ends_the_run(train):
    layout = ["rollout.replicas=2", "actor.ranks=2", "actor.zero_stage=3", "sync.bucket_mib=0.1"]
    result = train(f"run.loop={FAULTS}:receiver_raises", *layout, expect=1)
    assert re.search("rollout replica 1 .*no room for this tensor", result.output)


@pytest.mark.slow
def test_every_transport_gives_the_same_run(train):
    """With tied embeddings, small buckets, and a rate at which stale weights would show."""
    layout = ["actor.backend=fsdp", "actor.ranks=2", "run.steps=3", "sync.bucket_mib=0.2"]
    runs = [
        train(*layout, f"sync.transport={name}", f"placement.sleep={name == 'ipc'}", folder=name)
        for name in ("gloo", "ipc", "ray")
    ]
    for run in runs:
        assert all(row["rollout/logprob_gap"] < 1e-4 for row in run.steps)
        assert [row["sync/version"] for row in run.steps] == [1, 2, 3]
        assert run.samples(3) == runs[0].samples(3)
        torch.testing.assert_close(run.weights, runs[0].weights, atol=0, rtol=0)
    assert "lm_head.weight" not in runs[0].weights


@given(st.integers(1, 40_000), st.data())
def test_any_flipped_bit_changes_the_checksum(size, data):
    original = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.manual_seed(size))
    changed = original.clone()
    changed[data.draw(st.integers(0, size - 1))] ^= 1 << data.draw(st.integers(0, 7))
    assert buckets.checksum(changed) != buckets.checksum(original)


@pytest.mark.parametrize("shape", [(8, 8), (64, 128), (4, 4096)])
def test_moved_data_changes_the_checksum(shape):
    weights = torch.randn(shape, generator=torch.manual_seed(0))
    variants = weights, weights.T, weights.flip(0), weights.roll(2, 1), -weights
    assert len({buckets.checksum(variant) for variant in variants}) == len(variants)


@given(st.lists(st.integers(1, 50), min_size=1), st.integers(1, 100))
def test_buckets_hold_each_name_once_within_the_limit(sizes, limit):
    shapes = dict(enumerate(sizes))
    groups = buckets.group_names(shapes, limit)
    assert [name for group in groups for name in group] == list(shapes)
    assert all(len(g) == 1 or sum(shapes[name] for name in g) <= limit for g in groups)
