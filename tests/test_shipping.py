"""The Dockerfile and the deployment examples agree with the package."""

import os
import re
import shlex
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
import yaml

from rlhf.config.compose import compose

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SLURM = ROOT / "deploy/slurm.sh"
STAND_INS = {
    "scontrol": "printf 'one\\ntwo\\n'",
    "srun": """ulimit -Sn 200; ulimit -Sl 0; export STEP="$*"
        while [[ $1 = --* ]]; do shift; done; exec "$@" """,
    "ray": """[ "$1" = start ] || exit 0
        echo "$RAY_AUTH_TOKEN $STEP limits $(ulimit -Sn) $(ulimit -Sl)" >> steps; exec sleep 60""",
    "python": """case $1 in
        -c) echo token ;;
        -) until [ "$(cat steps | wc -l)" = 2 ]; do sleep 0.05; done ;;
        -m) trap 'sleep 0.3; touch saved; exit 143' TERM
            echo "$@"; for _ in $(seq 200); do sleep 0.05; done ;;
    esac""",
}


def overrides(command):
    return shlex.split(command.partition("rlhf.train")[2])


def test_the_image_gets_what_the_wheel_needs():
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    wheel = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert {*wheel["packages"], *wheel["force-include"], PROJECT["project"]["readme"]} <= set(kept)


@pytest.mark.parametrize("argument", ["ARG ENGINE", "ARG EXTRAS", "--build-arg ENGINE"])
def test_the_images_extras_exist(argument):
    (extras,) = re.findall(rf"{argument}=(\S+)", (ROOT / "Dockerfile").read_text())
    assert set(extras.split(",")) <= set(PROJECT["project"]["optional-dependencies"])


def test_the_rayjob_waits_for_all_its_gpus_and_writes_to_the_shared_volume():
    job = yaml.safe_load((ROOT / "deploy/rayjob.yaml").read_text())["spec"]
    config, cluster = compose(overrides(job["entrypoint"])), job["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert config.cluster.gpus == workers["maxReplicas"] * limits["nvidia.com/gpu"]
    for group in (cluster["headGroupSpec"], workers):
        pod = group["template"]["spec"]
        (claim,) = [v["name"] for v in pod["volumes"] if "persistentVolumeClaim" in v]
        (mount,) = [m for m in pod["containers"][0]["volumeMounts"] if m["name"] == claim]
        assert Path(config.run.dir).is_relative_to(mount["mountPath"])


def test_the_rayjobs_rdma_example_fits_where_it_stands():
    text = (ROOT / "deploy/rayjob.yaml").read_text()
    job = yaml.safe_load(re.sub(r"# (?=rdma/|securityContext|  capabilities)", "", text))
    (workers,) = job["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    assert any(name.startswith("rdma/") for name in container["resources"]["limits"])
    assert container["securityContext"]["capabilities"]["add"] == ["IPC_LOCK"]


def test_the_slurm_script_starts_every_node_and_lets_the_driver_save(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"JOB_ID": "7", "JOB_NUM_NODES": "2", "JOB_NODELIST": "one,two"}
    job |= {"GPUS_ON_NODE": "8", "CPUS_PER_TASK": "64"}
    environment = {f"SLURM_{name}": value for name, value in job.items()}
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    (example,) = re.findall(r"sbatch deploy/slurm.sh (.*)", SLURM.read_text())
    command = ["bash", SLURM, *example.split()]
    with subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True
    ) as batch:
        config = compose(overrides(batch.stdout.readline()))
        batch.send_signal(signal.SIGTERM)
        assert batch.wait(30) == 143 and (tmp_path / "saved").exists()
    assert (config.cluster.address, config.cluster.gpus) == ("one:20007", 16)
    assert f"run.dir={config.run.dir}" in example
    steps = (tmp_path / "steps").read_text()
    assert re.search(r"^token .*--nodelist=one .*--head", steps, re.M)
    assert re.search(r"^token .*--exclude=one .*--address=one:20007", steps, re.M)
    hard = subprocess.check_output(["bash", "-c", "echo $(ulimit -Hn) $(ulimit -Hl)"], text=True)
    assert steps.count(f"limits {hard}") == 2
