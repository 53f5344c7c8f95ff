"""A recipe in the making."""

from dataclasses import dataclass, field
from typing import Any

from rlhf.convert.options import Options


@dataclass
class Draft:
    verl: Options
    preset: str = "grpo"
    settings: dict[str, Any] = field(default_factory=dict)
    stated: set[str] = field(default_factory=set)
    """Our keys whose value comes from the script, and not from verl's defaults alone."""
    differences: list[str] = field(default_factory=list)

    def put(self, ours: str, value: Any, *sources: str) -> None:
        self.settings[ours] = value
        if any(source in self.verl for source in sources):
            self.stated.add(ours)

    def copy(self, ours: str, theirs: str, default: Any, kind: type | None = None) -> Any:
        """For an option that means the same. With a `default` of None, silence leaves ours."""
        if (value := self.verl.get(theirs, default, kind)) is not None:
            self.put(ours, value, theirs)
        return value

    def differs(self, text: str) -> None:
        self.differences.append(text)
