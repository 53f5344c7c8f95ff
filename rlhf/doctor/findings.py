"""What a check found."""

import textwrap
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "FAULT"]
    """Only a fault changes the exit status."""
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        body = self.text + (f"\nRemedy: {self.remedy}" if self.remedy else "")
        return f"  {self.level:<6}" + textwrap.indent(body, " " * 8).lstrip()
