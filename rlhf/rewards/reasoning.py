"""Separates what a model replies from what it thinks first."""

import re

_TAG = r"(?:seed:)?(?:think|thinking|thought|reasoning)"
_OPEN = (
    rf"<{_TAG}>|\[THINK\]|◁think▷|<\|(?:START_THINKING|begin_of_thought|inner_prefix)\|>"
    r"|<\|channel>thought|<\|channel\|>(?:analysis|commentary)"
)
_CLOSE = (
    rf"</{_TAG}>|\[/THINK\]|◁/think▷|<\|(?:END_THINKING|end_of_thought|inner_suffix)\|>"
    r"|<channel\|>|<\|channel\|>final"
)
_MARKER = re.compile(rf"(?P<open>{_OPEN})|{_CLOSE}")
_OPEN_AT_END = re.compile(rf"(?:{_OPEN})(?:<\|message\|>)?\s*\Z")
_WRAPPER = re.compile(r"<\|(?:(?:START|END)_RESPONSE|(?:begin|end)_of_solution|message|return)\|>")


def without_reasoning(completion: str, prompt_text: str = "") -> str:
    """The text outside reasoning. It is empty if the model was still thinking at the end.

    A chat template may open the reasoning itself, at the end of `prompt_text`. Without the prompt,
    that shows only once the reasoning closes.
    """
    thinking = bool(_OPEN_AT_END.search(prompt_text))
    kept: list[str] = []
    start = 0
    for marker in _MARKER.finditer(completion):
        if not thinking:
            kept = [*kept, completion[start : marker.start()]] if marker["open"] else []
        thinking, start = bool(marker["open"]), marker.end()
    return "" if thinking else _WRAPPER.sub("", "\n".join([*kept, completion[start:]])).strip()
