"""The `math` reward: math-verify, shown only the one answer that a completion commits to."""

import functools
import re
from typing import Any

from rlhf.errors import InputError
from rlhf.rewards.answers import accepted, boxes, marked_line

try:
    import math_verify
    from math_verify.errors import TimeoutException
except ImportError as error:
    raise InputError(
        "reward.function=math needs the math extra: pip install math-verify"
    ) from error

_MARK = re.compile(r"####|\banswer(?:\s+is\b:?|\**:)", re.IGNORECASE)
_HEDGE = re.compile(r"(?<![a-z])(?:or|either|maybe|perhaps|possibly)(?![a-z])|\\lor|\\vee", re.I)
_SECOND_GUESS = re.compile(rf"(?:{_HEDGE.pattern})[^.\n]*\d", re.IGNORECASE)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_SCALE = r"(?:hundred|thousand|[mb]illion|dozen|squared|cubed|halves|third|quarter|\w+ths|pi)s?\b"
_UNIT = re.compile(rf"(?<=[\d$)])\**(?: (?!{_SCALE})[a-z]{{2,}})+$")
_LIMIT_S = 5


def math(completion: str, answer: Any) -> dict[str, float]:
    """An answer too hard to compare, such as 9^9^9^9, is wrong, and counts in `undecided`."""
    texts = [_expected(text) for text in accepted(answer)]
    expected = [_parse_expected(text) for text in texts]
    given = _commitments(completion.rpartition("</think>")[2])
    if not given or (any(map(_HEDGE.search, given)) and not any(map(_HEDGE.search, texts))):
        return {"score": 0.0, "undecided": 0.0}
    try:
        right = all(any(_equal(one, text) for one in expected) for text in given)
    except (Exception, TimeoutException):  # SymPy raises all kinds on a model's odd formulas.
        return {"score": 0.0, "undecided": 1.0}
    return {"score": float(right), "undecided": 0.0}


def _commitments(text: str) -> list[str]:
    """Every box; else the sentence after the last mark; else a completion that is a formula."""
    if found := boxes(text):
        return list(dict.fromkeys(found))
    if marks := _MARK.findall(text):
        return _after_mark(text.rpartition(marks[-1])[2].lstrip("*: \n"))
    prose = re.search(r"\n|\\boxed|(?<![\\A-Za-z])[A-Za-z]{3}", text.strip())
    return [] if prose else [text.strip()]


def _after_mark(text: str) -> list[str]:
    """A displayed formula, or the first sentence without its unit; nothing if a hedge follows."""
    if display := _DISPLAY.match(text):
        given, rest = display[0], text[display.end() :]
    else:
        given, rest = [*re.split(r"\. |\n", text, maxsplit=1), ""][:2]
    if _SECOND_GUESS.search(rest):
        return []
    given = given.strip("*. ")
    return [given if _HEDGE.search(given) else _UNIT.sub("", given)]


def _expected(answer: str) -> str:
    return marked_line(answer, "####") if "####" in answer else (boxes(answer) or [answer])[-1]


def _parse(formula: str) -> list[Any]:
    formula = re.sub(r"(?<!\\)\$|\\[()\[\]]", "", formula)
    return math_verify.parse(
        rf"\boxed{{{formula.strip()}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",
        parsing_timeout=_LIMIT_S,
        raise_on_error=True,
    )


@functools.lru_cache(maxsize=1024)
def _parse_expected(text: str) -> list[Any]:
    parsed = _parse(text) if text else []
    if not parsed:
        raise InputError(f"the answer {text!r:.60} is not a formula. Check data.answer_key")
    return parsed


def _equal(expected: list[Any], given: str) -> bool:
    return math_verify.verify(
        expected, _parse(given), timeout_seconds=_LIMIT_S, raise_on_error=True
    )
