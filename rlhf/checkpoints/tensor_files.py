"""Writes safetensors files."""

import os
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor


def write(tensors: dict[str, Tensor], path: Path) -> None:
    """The library gives its file mode 0600, so that of a plain new file is put back."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    os.chmod(path, mode)
