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

from rlhf.checkpoints.shard_files import CHUNK_BYTES, ShardFile, is_local
from rlhf.errors import Damaged, InputError

FORMAT = 2
STATE = "state.json"
_OURS = re.compile(r"/((actor|critic)-\d+\.safetensors|state\.partial|\.tmp\w{6})$")
"""With STATE, what a save writes. One of format 1 may have left a `.tmp` file."""


@dataclass(frozen=True)
class Checkpoint:
    folder: str
    state: dict[str, Any]

    def files(self, role: str) -> list[ShardFile]:
        """In the order of the ranks that wrote them."""
        listed, checked = self.state["files"], self.state["format"] > 1
        names = [f"{role}-{r}.safetensors" for r in range(sum(n.startswith(role) for n in listed))]
        return [
            ShardFile(f"{self.folder}/{name}", listed[name]["header_crc32"] if checked else None)
            for name in names
        ]


def _read_state(folder: str) -> dict[str, Any]:
    try:
        with fsspec.open(f"{folder}/{STATE}") as file:
            state = json.load(file)
        version = state["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Damaged(f"its {STATE} cannot be read: {error}") from error
    crc, known = state.pop("crc32", None), range(1, FORMAT + 1)
    if version not in known and all(crc != _crc(state | {"format": n}) for n in known):
        raise InputError(f"{folder} has format {version}, and this rlhf reads {FORMAT}: upgrade it")
    if crc != _crc(state):
        raise Damaged(f"its {STATE} has changed")
    return state


def read(folder: str) -> Checkpoint:
    """Checks that the files are there, and their sizes. Whoever reads them checks their content.

    Format 1 has only a checksum of each whole file, which is verified here.
    """
    state = _read_state(folder)
    filesystem, root = fsspec.url_to_fs(folder, use_listings_cache=False)

    def check(name: str) -> None:
        path, expected = f"{root}/{name}", state["files"][name]
        try:
            if state["format"] == 1 and _file_crc(filesystem, path) != expected:
                raise Damaged(f"{name} has the wrong checksum")
            if state["format"] > 1 and filesystem.size(path) != expected["bytes"]:
                raise Damaged(f"{name} has the wrong size")
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, state["files"]))
    return Checkpoint(folder, state)


def _file_crc(filesystem: Any, path: str) -> int:
    value = 0
    with filesystem.open(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            value = zlib.crc32(chunk, value)
    return value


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

    def newest(
        self, say: Callable[[str], None], damaged: tuple[Checkpoint, str] | None = None
    ) -> Checkpoint | None:
        """The newest whole checkpoint. If all are damaged, that is an error, not a fresh start.

        `damaged` is one that failed to load, with the reason. The search goes on below it.
        """
        steps = candidates = self.published()
        if damaged:
            say(f"Warning: the checkpoint {damaged[0].folder} is damaged: {damaged[1]}")
            candidates = [step for step in steps if step < damaged[0].state["step"]]
        for step in reversed(candidates):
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
        if is_local(self.url):
            os.makedirs(self._path(step), exist_ok=True)
        return self.folder(step)

    def publish(self, step: int, state: dict[str, Any], keep: int) -> None:
        """Only then are older checkpoints, and leftovers of unfinished ones, removed."""
        state = json.loads(json.dumps({"format": FORMAT} | state))
        text = json.dumps(state | {"crc32": _crc(state)}, indent=1).encode()
        if is_local(self.url):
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
        if is_local(self.url) and os.path.islink(self._path(step)):
            return os.unlink(self._path(step))  # It leads to another run's checkpoint.
        found = self._filesystem.find(self._path(step), maxdepth=1)
        states = [path for path in found if path.endswith(f"/{STATE}")]
        for path in [*states, *filter(_OURS.search, found)]:
            self._filesystem.rm_file(path)
        if is_local(self.url):
            with contextlib.suppress(OSError):
                os.rmdir(self._path(step))

    def _steps(self) -> list[int]:
        exists = self._filesystem.exists(self._root)
        paths = self._filesystem.ls(self._root, detail=False) if exists else []
        return sorted(int(m[1]) for path in paths if (m := re.search(r"/step-(\d+)/?$", path)))

    def _path(self, step: int, name: str = "") -> str:
        return f"{self._root}/step-{step}/{name}".rstrip("/")
