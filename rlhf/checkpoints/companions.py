"""The files of an export beside its weights: config, tokenizer and code.

They are the source's own. Written anew, they would be in the installed transformers' format, which
older versions misread.
"""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from rlhf.models import Source

PATTERNS = (
    *("config.json", "generation_config.json", "*processor_config.json", "*.py", "LICENSE*"),
    *("tokenizer*", "*.model", "*.tiktoken", "tekken.json", "vocab.*", "merges.txt"),
    *("added_tokens.json", "special_tokens_map.json", "chat_template.*"),
    "additional_chat_templates/*",
)


def copy(source: Source, folder: Path, dtype: str, chat_template: str | None) -> None:
    """Only the weights' `dtype`, and a chat template that the run replaced, are changed."""
    tokenizer = source.tokenizer()  # For a hub name, this also fetches its files.
    origin = Path(cached_file(source.path, "config.json")).parent
    for pattern in (*PATTERNS, *tokenizer.vocab_files_names.values()):
        for file in filter(Path.is_file, origin.glob(pattern)):
            target = folder / file.relative_to(origin)
            target.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, target)
    _edit(folder / "config.json", lambda config: _retyped(config, dtype))
    if chat_template and chat_template != tokenizer.chat_template:
        (folder / "chat_template.jinja").write_text(chat_template, "utf-8")
        for name in ("tokenizer_config.json", "chat_template.json"):
            _edit(folder / name, lambda old: _replaced(old, "chat_template", chat_template))


def _retyped(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {key: _retyped(part, dtype) for key, part in config.items() if isinstance(part, dict)}
    return _replaced(_replaced(config | parts, "dtype", dtype), "torch_dtype", dtype)


def _replaced(settings: dict[str, Any], key: str, value: str) -> dict[str, Any]:
    return settings | {key: value} if key in settings else settings


def _edit(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    if path.exists() and (new := change(old := json.loads(path.read_bytes()))) != old:
        path.write_text(json.dumps(new, indent=2) + "\n")
