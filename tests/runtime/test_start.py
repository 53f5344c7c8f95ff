"""What keeps a run's start short."""

import subprocess
import sys

FORKING = """
import os, sys
from rlhf.runtime import forks

def child():
    print("fractions" in sys.modules, os.environ.get("LATE"), os.environ.get("EARLY"), flush=True)
    sys.exit(7)

if __name__ == "__main__":
    os.environ["EARLY"] = "1"
    forks.start_server("fractions")
    os.environ["LATE"] = os.environ.pop("EARLY")
    process = forks.Context().Process(target=child)
    process.start()
    process.join()
    print("fractions" in sys.modules, process.exitcode)
"""
CHECKING = """
import sys
from rlhf.runtime import devices, survey

print(survey.missing(["/", "/nowhere"], None))
devices._call = lambda *_: None  # A driver of version 0, which suits no build of torch.
try:
    devices.probe(cuda=True)
except RuntimeError as error:
    print(error)
print("torch" in sys.modules)
"""


def printed(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True, timeout=60).split()


def test_a_fork_has_the_servers_imports_and_its_parents_variables(tmp_path):
    (tmp_path / "script.py").write_text(FORKING)
    assert printed(tmp_path / "script.py") == ["True", "1", "None", "False", "7"]


def test_the_checks_on_nodes_need_no_torch():
    said = " ".join(printed("-c", CHECKING))
    assert said.startswith("['/nowhere'] This node has a GPU, but torch 2.")
    assert said.endswith("cluster.gpus=0 False")
