"""`sync.ray_backend=nixl`, which needs neither a GPU nor RDMA."""

import json
from pathlib import Path

import psutil
import pytest

from rlhf import loop


def train_and_inspect(run):
    """Records the addresses of the sockets of each process of the run that has loaded UCX."""
    loop.train(run)
    users = [
        process
        for process in psutil.Process().children(recursive=True)
        if "Relay" in process.name()
        and any("libplugin_UCX" in region.path for region in process.memory_maps())
    ]
    found = [[a.ip for s in p.net_connections() for a in (s.laddr, s.raddr) if a] for p in users]
    Path(run.config.run.dir, "addresses.json").write_text(json.dumps(found))


@pytest.mark.slow
def test_a_run_syncs_over_nixl_and_stays_on_loopback(train):
    transport = "sync.transport=ray", "sync.ray_backend=nixl", "sync.bucket_mib=0.2"
    result = train(*transport, "actor.backend=fsdp", f"run.loop={__file__}:train_and_inspect")
    assert [row["sync/version"] for row in result.steps] == [1, 2]
    assert all(row["rollout/logprob_gap"] < 1e-4 for row in result.steps)
    source, sink = json.loads((result.folder / "addresses.json").read_text())
    assert {*source, *sink} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
