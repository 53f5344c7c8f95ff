"""Decides tests of text and numbers. None is the answer when only a run could tell."""

import fnmatch
import operator
import re

from rlhf.convert.shell.words import Variables, why_unknown

_COMPARISONS = {
    f"-{name}": getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]
}


def combine(connective: str, left: bool | None, right: bool | None) -> bool | None:
    decisive = connective == "||"
    if decisive in (left, right):
        return decisive
    return None if None in (left, right) else not decisive


def negate(answer: bool | None) -> bool | None:
    return None if answer is None else not answer


def matches(variables: Variables, subject: str, pattern: str) -> bool | None:
    """Both are unexpanded words."""
    text, glob = _operand(variables, subject), _operand(variables, pattern)
    quoted = re.search("['\"\\\\]", pattern) and re.search(r"[*?\[]", glob)
    if why_unknown(text + glob) or quoted:
        return None
    return fnmatch.fnmatchcase(text, glob)


def decide(variables: Variables, words: list[str], globs: bool) -> bool | None:
    """`words` are those between the brackets. `globs` is for double brackets."""
    if "(" in words:
        return None
    for connective in ("||", "&&"):
        if connective in words:
            at = words.index(connective)
            left, right = (decide(variables, part, globs) for part in (words[:at], words[at + 1 :]))
            return combine(connective, left, right)
    if words[:1] == ["!"]:
        return negate(decide(variables, words[1:], globs))
    texts = [_operand(variables, word) for word in words]
    match texts:
        case _ if any(map(why_unknown, texts)):
            return None
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [a, "=" | "==" | "!=" as sign, b]:
            equal = matches(variables, words[0], words[2]) if globs else a == b
            return negate(equal) if sign == "!=" else equal
        case [a, sign, b] if sign in _COMPARISONS and re.fullmatch(r"-?\d+ -?\d+", f"{a} {b}"):
            return _COMPARISONS[sign](int(a), int(b))
    return None


def _operand(variables: Variables, word: str) -> str:
    variables.unset_is_empty = True
    text = variables.text(word)
    variables.unset_is_empty = False
    return text
