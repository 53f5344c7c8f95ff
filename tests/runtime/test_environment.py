"""What workers are told through their environment, and what the cluster is asked for."""

import contextlib
import json
import os

import pytest
from ray.autoscaler.sdk import request_resources

from rlhf.planning.nodes import ShortOfResources
from rlhf.runtime import allocator, environment, survey


@pytest.mark.parametrize(
    ("job", "configured", "expected"),
    [
        (None, {}, "3"),
        ({}, {}, None),
        ({"env_vars": {"OMP_NUM_THREADS": "3"}}, {}, "3"),
        ({}, {"OMP_NUM_THREADS": 5}, "5"),
    ],
)
def test_the_thread_count_that_ray_gives_a_job_is_not_the_users(
    monkeypatch, job, configured, expected
):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    if job is not None:
        monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps({"runtime_env": job}))
    assert environment.for_workers(configured, True).given.get("OMP_NUM_THREADS") == expected


def test_only_sglang_turns_off_what_nvlink_between_nodes_needs():
    vllm, sglang = (environment.for_workers({}, False, e).defaults for e in ("vllm", "sglang"))
    assert "NCCL_CUMEM_ENABLE" not in vllm and sglang["NCCL_CUMEM_ENABLE"] == "0"
    assert vllm["TORCH_DIST_USE_NCCL2"] == sglang["TORCH_DIST_USE_NCCL2"] == "0"


def test_an_engine_keeps_every_allocator_option_but_expansion(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:64, expandable_segments:True")
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    allocator.forbid_expansion()
    assert [os.environ.get(name) for name in allocator.VARIABLES] == ["max_split_size_mb:64", None]


@pytest.mark.parametrize("arrives", [True, False])
def test_a_request_to_the_autoscaler_is_withdrawn(cluster, monkeypatch, arrives):
    def request(bundles):
        request_resources(bundles=bundles)
        requests.append(len(bundles))

    def plan(nodes):
        if not (arrives and requests):
            raise ShortOfResources("too few", 6, False, {})

    requests = []
    monkeypatch.setattr(survey, "request_resources", request)
    limits = "get_max_resources_from_cluster_config"
    monkeypatch.setattr(survey.state.state, limits, lambda: {"CPU": 100})
    with contextlib.nullcontext() if arrives else pytest.raises(ShortOfResources):
        survey.when_ready(plan, 60 if arrives else 1, print)
    assert requests == [6, 0]
