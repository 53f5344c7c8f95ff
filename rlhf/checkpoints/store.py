"""The folder of checkpoints. `step-N/state.json` is written last, and publishes a checkpoint."""

import contextlib
import json
import os
import re
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import fsspec

from rlhf.checkpoints import shards
from rlhf.errors import InputError

FORMAT = 1
STATE = "state.json"
_OURS = re.compile(r"/((actor|critic)-\d+\.safetensors|state\.partial|\.tmp\w{6})$")
"""With STATE, what a save writes. safetensors renames a `.tmp` file when it is whole."""


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    state: dict[str, Any]

    def files(self, role: str) -> list[str]:
        return [f"{self.folder}/{n}" for n in self.state["files"] if n.startswith(f"{role}-")]


class Damaged(ValueError):
    pass


def _read_state(folder: str) -> dict[str, Any]:
    try:
        with fsspec.open(f"{folder}/{STATE}") as file:
            state = json.load(file)
        version = state["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"its {STATE} cannot be read: {error}") from error
    if version != FORMAT:
        raise InputError(f"{folder} has format {version}, and this rlhf reads {FORMAT}: upgrade it")
    if state.pop("crc32", None) != _crc(state):
        raise Damaged(f"its {STATE} has changed")
    return state


def read(folder: str) -> Checkpoint:
    """Checks every byte."""
    state = _read_state(folder)
    try:
        with ThreadPoolExecutor(8) as pool:
            sums = list(pool.map(shards.crc, [f"{folder}/{name}" for name in state["files"]]))
    except FileNotFoundError as error:
        raise Damaged(f"a file is missing: {error}") from error
    for (name, expected), found in zip(state["files"].items(), sums, strict=True):
        if found != expected:
            raise Damaged(f"{name} has the wrong checksum")
    return Checkpoint(folder, state)


def _crc(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state).encode())


class Store:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._filesystem, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)
            self.published()
        except Exception as error:  # Each storage library has errors of its own.
            remedy = "; pip install 'rlhf[s3]'" if isinstance(error, ImportError) else ""
            raise InputError(f"run.checkpoint_dir={url}: {error}{remedy}") from error

    def folder(self, step: int) -> str:
        return f"{self.url}/step-{step}"

    def published(self) -> list[int]:
        return [s for s in self._steps() if self._filesystem.exists(self._path(s, STATE))]

    def newest(self, say: Callable[[str], None]) -> Checkpoint | None:
        """The newest whole checkpoint. If all are damaged, that is an error, not a fresh start."""
        steps = self.published()
        for step in reversed(steps):
            try:
                return read(self.folder(step))
            except Damaged as damage:
                say(f"Warning: the checkpoint {self.folder(step)} is damaged: {damage}")
        if steps:
            raise InputError(
                f"Every checkpoint in {self.url} is damaged. Restore one, or use another run.dir"
            )
        return None

    def identity(self) -> dict[str, Any]:
        """What the newest checkpoint says that a resume must not change. Reads no weights."""
        for step in reversed(self.published()):
            with contextlib.suppress(Damaged):
                return _read_state(self.folder(step))["identity"]
        return {}

    def begin(self, step: int) -> str:
        self.discard(step)
        if shards.is_local(self.url):
            os.makedirs(self._path(step), exist_ok=True)
        return self.folder(step)

    def publish(self, step: int, state: dict[str, Any], keep: int) -> None:
        """Only then are older checkpoints, and leftovers of unfinished ones, removed."""
        state = json.loads(json.dumps({"format": FORMAT} | state))
        text = json.dumps(state | {"crc32": _crc(state)}, indent=1).encode()
        if shards.is_local(self.url):
            with open(self._path(step, "state.partial"), "wb") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, self._path(step, STATE))
        else:
            self._filesystem.pipe_file(self._path(step, STATE), text)
        kept = [other for other in self.published() if other <= step][-keep:]
        for other in self._steps():
            if other not in kept:
                self.discard(other)

    def discard(self, step: int) -> None:
        """Unpublish a checkpoint and delete its files. Any other file there is the user's."""
        if shards.is_local(self.url) and os.path.islink(self._path(step)):
            return os.unlink(self._path(step))  # It leads to another run's checkpoint.
        found = self._filesystem.find(self._path(step), maxdepth=1)
        states = [path for path in found if path.endswith(f"/{STATE}")]
        for path in [*states, *filter(_OURS.search, found)]:
            self._filesystem.rm_file(path)
        if shards.is_local(self.url):
            with contextlib.suppress(OSError):
                os.rmdir(self._path(step))

    def _steps(self) -> list[int]:
        exists = self._filesystem.exists(self._root)
        paths = self._filesystem.ls(self._root, detail=False) if exists else []
        return sorted(int(m[1]) for path in paths if (m := re.search(r"/step-(\d+)/?$", path)))

    def _path(self, step: int, name: str = "") -> str:
        return f"{self._root}/step-{step}/{name}".rstrip("/")
