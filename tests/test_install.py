"""An installed copy trains from a folder outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import harness
import nodes
import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize(
    "source",
    [pytest.param("wheel", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.long)],
)
def test_an_install_runs_the_quick_start_and_a_recipe(source, tiny_model, tmp_path):
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "site", package], check=True)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    small = f"model.path={tiny_model}", f"reward.function={harness.REWARD}", "run.steps=1"
    for name, recipe in (("quick", []), ("dapo", ["recipe=dapo"])):
        result = nodes.train(tmp_path / name, *recipe, *small, **outside)
        assert f"{tmp_path}/site/rlhf/recipes/data" in (result.folder / "config.yaml").read_text()
        assert result.steps[0]["actor/grad_norm"] > 0 and "val/reward" in result.steps[0]
