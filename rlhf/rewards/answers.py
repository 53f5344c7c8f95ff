"""The built-in rewards, which compare a completion with the row's answer."""

import re
from decimal import Decimal
from typing import Any

from rlhf.errors import InputError

_NUMBER = re.compile(
    r"(?P<minus>(?<![\w)])-\\?\$?)?"
    r"(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
    r"(?:/(?P<divisor>[1-9]\d*))?"
)
_UNIT = re.compile(r"\\text\{[^{}\d]*\}\^\{?\d\}?")
_HEADING = re.compile(r"\**(?:[A-Za-z]|\d+\.\s+\S)")
"""In Markdown, `#### Step 1` and `#### 1. Add` are headings, not answers."""


def exact(completion: str, answer: Any) -> float:
    """1 if the completion is the answer, apart from white space around them."""
    texts = accepted(answer)
    if any("\n#### " in text for text in texts):
        raise InputError(
            "the answer is a worked solution that ends in ####, which no completion will equal. "
            "Set reward.function=gsm8k"
        )
    return float(completion.strip() in texts)


def gsm8k(completion: str, answer: Any) -> float:
    """1 if the completion's final number is the answer's."""
    expected = []
    for text in accepted(answer):
        numbers = _numbers(text.rpartition("####")[2])
        if len(numbers) != 1:
            raise InputError(
                f"the answer must be one number, or end in `#### number`, but is {text!r:.60}. "
                "Check data.answer_key, or set reward.function=math"
            )
        expected += numbers
    marked = marked_line(completion, "####") if "####" in completion else ""
    if _numbers(marked) and not _HEADING.match(marked):
        given = _numbers(marked)[:1]
    elif boxed := boxes(completion):
        given = _numbers(_UNIT.sub("", boxed[-1].rpartition("=")[2]))
    else:
        given = _numbers(completion)[-1:]
    return float(len(given) == 1 and given[0] in expected)


def accepted(answer: Any) -> list[str]:
    """The right answers as text. A list names several."""
    if answer is None or answer == []:
        raise InputError(
            "the row has no answer to compare with. Name its column in data.answer_key, "
            "fill the row, or set a reward.function that needs none"
        )
    if isinstance(answer, list):
        return [text for one in answer for text in accepted(one)]
    if isinstance(answer, dict):
        raise InputError(
            f"the answer is an object with the keys {', '.join(answer)}. "
            "Choose one with data.answer_key=column.key"
        )
    if isinstance(answer, float):
        plain = format(Decimal(repr(answer)), "f")
        return [plain, plain.removesuffix(".0")]
    return [str(answer).strip()]


def marked_line(text: str, mark: str) -> str:
    """The first line of text after the last `mark`."""
    return text.rpartition(mark)[2].strip().partition("\n")[0]


def boxes(text: str) -> list[str]:
    r"""The content of each closed `\boxed{...}`."""
    found: list[str] = []
    starts: list[int | None] = []
    for match in re.finditer(r"\\boxed\s*\{|\\[{}]|[{}]", text):
        if match[0] == "}":
            if starts and (start := starts.pop()) is not None:
                found.append(text[start : match.start()].strip())
        elif match[0] not in (r"\{", r"\}"):
            starts.append(None if match[0] == "{" else match.end())
    return found


def _numbers(text: str) -> list[Decimal]:
    text = re.sub(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d)", ",", text).replace("\N{MINUS SIGN}", "-")
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    return [
        Decimal(("-" if match["minus"] else "") + match["digits"].replace(",", ""))
        / Decimal(match["divisor"] or 1)
        for match in _NUMBER.finditer(text)
    ]
