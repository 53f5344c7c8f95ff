"""Cuts a script into words and operators. Words keep their quotes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from rlhf.errors import InputError

_SKIPPED = re.compile(r"(?:[ \t]|\\\n)+|#[^\n]*")
_REDIRECTION = re.compile(r"(?:\d*(?:<<<|<<-?|>>|[<>]&?)|&>>?)(?!\()[ \t]*")
_OPERATOR = re.compile(r";;|&&|\|\||\|&|\((?!\()|[;&|)\n]")
_CLOSERS = {"$(": ")", "<(": ")", ">(": ")", "${": "}", "(": ")", '"': '"', "`": "`"}


@dataclass(frozen=True)
class Token:
    text: str
    line: int


def tokenize(script: str) -> Iterator[Token]:
    """Comments, redirections and here-documents are left out."""
    at, line = 0, 1
    markers: list[str] = []
    while at < len(script):
        if match := _SKIPPED.match(script, at):
            end = match.end()
        elif match := _REDIRECTION.match(script, at):
            end = _word_end(script, match.end())
            if match[0].count("<") == 2:
                markers.append(re.sub(r"['\"\\]", "", script[match.end() : end]))
        else:
            match = _OPERATOR.match(script, at)
            end = match.end() if match else _word_end(script, at)
            yield Token(script[at:end], line)
            while script[at] == "\n" and markers:
                last = re.compile(rf"^\t*{re.escape(markers.pop(0))}$", re.M).search(script, end)
                end = last.end() if last else len(script)
        at, line = end, line + script.count("\n", at, end)


def piece_end(text: str, at: int, quoted: bool = False) -> int:
    """The end of the character, escape, quotation or bracketed expansion that starts at `at`."""
    if text[at] == "\\":
        return at + 2
    openers = ("$(", "${", "`") if quoted else (*_CLOSERS, "'")
    opener = next((opener for opener in openers if text.startswith(opener, at)), None)
    if opener is None:
        return at + 1
    end = at + len(opener)
    while end < len(text):
        if text[end] == _CLOSERS.get(opener, "'"):
            return end + 1
        if opener == "'" or (opener == "${" and text[end] == "("):
            end += 1
        else:
            end = piece_end(text, end, quoted=opener == '"')
    line = text.count("\n", 0, at) + 1
    raise InputError(f"line {line}: this {opener} is never closed")


def _word_end(script: str, start: int) -> int:
    at = start
    while at < len(script):
        opens = script.startswith(("<(", ">("), at) or (at == start and script[at] == "(")
        if script[at] in " \t\n;&|()<>" and not opens:
            break
        at = piece_end(script, at)
    return at
