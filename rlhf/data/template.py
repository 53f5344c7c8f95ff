"""`data.prompt_template`: text in which `{prompt}` and `{column}` stand for a row's cells."""

import json
import re
from collections.abc import Mapping
from typing import Any

_ARGUMENT = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
# A command has two letters or more: a shell leaves the \n of '{context}\n{prompt}' as typed.
_LATEX = rf"(?:\\[a-zA-Z]{{2,}}(?:\[[^\]]*\])?|[_^])(?:{_ARGUMENT})+"
_PIECE = re.compile(rf"{_LATEX}|\{{(?P<name>[^\W\d][\w .-]*)\}}")


def names(template: str | None) -> list[str]:
    """The names in braces, other than `prompt` and the arguments of LaTeX such as `\\boxed{x}`."""
    found = (match["name"] for match in _PIECE.finditer(template or ""))
    return list(dict.fromkeys(name for name in found if name and name != "prompt"))


def fill(template: str, prompt: str, cells: Mapping[str, Any]) -> str:
    """Other braces stay as they are, and so do those in the text that is put in."""
    if not cells:
        return template.replace("{prompt}", prompt)

    def piece(match: re.Match[str]) -> str:
        if match["name"] in cells:
            return as_text(cells[match["name"]])
        return match[0].replace("{prompt}", prompt)

    return _PIECE.sub(piece, template)


def as_text(cell: Any) -> str:
    """Lists and objects as JSON. A missing cell, or the NaN that pandas writes for it, is empty."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, (dict, list)):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)
