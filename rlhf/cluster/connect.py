"""Joins a Ray cluster, or starts an embedded one that listens on loopback and contacts nothing."""

import contextlib
import logging
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rlhf.cluster.environment import QUIET
from rlhf.errors import InputError


def prepare(address: str | None) -> None:
    """Set what Ray and transformers read when they are imported."""
    defaults = QUIET | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
    defaults |= {"TOKENIZERS_PARALLELISM": "true", "RAY_IGNORE_UNHANDLED_ERRORS": "1"}
    if _address(address) is None:
        defaults |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means "loopback".
            "RAY_USAGE_STATS_REPORT_URL": "none",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """A connection that the caller made earlier is used as it is, and left open."""
    import ray

    if ray.is_initialized():
        yield
        return
    with tempfile.TemporaryDirectory(prefix="rlhf-") as scratch:
        try:
            if found := _address(address):
                _join(found)
            else:
                _embed(Path(scratch))
            yield
        finally:
            ray.shutdown()


def _address(configured: str | None) -> str | None:
    address = configured or os.environ.get("RAY_ADDRESS")
    return None if address == "local" else address or None


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if address.startswith("ray://"):
            raise ConnectionError("Ray Client is not supported; use ray job submit")
        if port.isdigit() and "/" not in host:  # Ray itself would retry for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(
            f"cluster.address={address}: cannot join that cluster ({error}). "
            "Unset it and RAY_ADDRESS to run on this machine"
        ) from error


def _embed(scratch: Path) -> None:
    """A head asks cloud metadata services where it runs, unless its HOME holds this file."""
    import ray

    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    home = str(Path.home())
    disguise = {"HOME": str(scratch), "PYTHONUSERBASE": site.getuserbase()}
    restore = {name: os.environ.get(name) for name in disguise}
    os.environ.update(disguise)
    try:
        ray.init(
            "local",
            num_cpus=max(len(os.sched_getaffinity(0)), 4),  # So that a laptop runs small layouts.
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": {"HOME": home}},
        )
    finally:
        for name, value in restore.items():
            os.environ.pop(name)
            os.environ.update({name: value} if value is not None else {})
