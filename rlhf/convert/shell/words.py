"""Expands words. What only a run could tell becomes a mark in the text, which says why."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping

from rlhf.convert.shell.tokens import piece_end

_MARK = re.compile("\0([^\0]*)\0")  # No shell string can hold a NUL.
_BREAK = None
"""Between pieces of text, the end of a word."""
_PARAMETER = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
_BRACED = re.compile(r"(\w+|[@*#])(?:\[([@*]|\d+)\])?(?:(:?)([-=+?])(.*))?", re.S)
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: int(a / b),
    ast.Mod: lambda a, b: a - b * int(a / b),
    ast.Pow: lambda a, b: int(float(a) ** b),
}


def unknown(why: str) -> str:
    return "\0" + why.replace("\0", "") + "\0"


def why_unknown(text: str) -> str | None:
    return match[1] if (match := _MARK.search(text)) else None


class Variables:
    """Every variable is an array; the script's arguments are the array `@`."""

    def __init__(self, environment: Mapping[str, str], arguments: list[str]) -> None:
        self.values = {"@": arguments}
        self.environment = dict(environment)
        self.inherited: set[str] = set()
        """Those that were read from the environment."""
        self.doubt: str | None = None
        """Set within code that may or may not run. It taints what is assigned."""
        self.unset_is_empty = False
        """So it is in a test. In a value, it more likely means that another file sets it."""

    def get(self, name: str) -> list[str] | None:
        if name == "#":
            return [next(filter(why_unknown, self.values["@"]), str(len(self.values["@"])))]
        if name.isdigit():
            return self.values["@"][int(name) - 1 :][:1] if int(name) else [unknown("it uses $0")]
        if name not in self.values and name in self.environment:
            self.inherited.add(name)
            return [self.environment[name]]
        return self.values.get(name.replace("*", "@"))

    def set(self, name: str, values: list[str]) -> None:
        self.values[name] = [unknown(f"${name} is set {self.doubt}")] if self.doubt else values

    def text(self, word: str, quoted: bool = False) -> str:
        """As on the right of an assignment, where nothing is split."""
        pieces = self._pieces(word, quoted, split=False)
        return "".join(" " if piece is _BREAK else piece for piece in pieces)

    def fields(self, words: list[str]) -> list[str]:
        """As in a command."""
        fields: list[list[str]] = []
        for word in words:
            fields.append([])
            for piece in self._pieces(word, quoted=False, split=True):
                if piece is _BREAK:
                    fields.append([])
                else:
                    fields[-1].append(piece)
        return ["".join(pieces) for pieces in fields if pieces]

    def _pieces(self, word: str, quoted: bool, split: bool) -> Iterator[str | None]:
        at = 0
        while at < len(word):
            simple = _PARAMETER.match(word, at)
            end = simple.end() if simple else piece_end(word, at, quoted)
            piece, at = word[at:end], end
            if piece[0] == "\\":
                kept = quoted and piece[1:] not in '$`"\\\n'
                yield from [piece if kept else piece[1:]] * (piece != "\\\n")
            elif piece == "$" and not quoted and word.startswith("'", at):
                yield unknown("$'...' is not understood")
            elif len(piece) == 1:
                yield piece
            elif piece[0] == "'":
                yield piece[1:-1]
            elif piece[0] == '"':
                yield from [""] * ("@" not in piece)  # An empty "$@" is no word at all.
                yield from self._pieces(piece[1:-1], True, False)
            elif piece.startswith("$(("):
                yield self._arithmetic(piece)
            elif simple or piece.startswith("${"):
                yield from self._parameter(simple[1] if simple else piece[2:-1], quoted, split)
            else:
                yield unknown(f"it takes the output of {piece}")

    def _parameter(self, inside: str, quoted: bool, split: bool) -> Iterator[str | None]:
        if not (match := _BRACED.fullmatch(inside)):
            yield unknown(f"${{{inside}}} is not understood")
            return
        name, index, colon, action, other = match.groups()
        found = self.get(name)
        whole = (index or name) in ("@", "*")
        values = (found or []) if whole else (found or [])[int(index or 0) :][:1]
        doubtful = next(filter(why_unknown, found or []), None)
        present = bool(values) and not (colon and values == [""])
        if doubtful and (action == "+" or not (values or whole)):
            values = [doubtful]
        elif action == "=" and not present:
            self.set(name, [self.text(other)])
            values = self.values[name]
        elif action == ("+" if present else "-"):
            yield from self._alternative(other, quoted, split)
            return
        elif not (present or action == "+") and (action or not (found or whole)):
            lenient = self.unset_is_empty and not action
            values = [] if lenient else [unknown(f"${name} is not set")]
        for position, value in enumerate([" ".join(values)] if "*" in (index, name) else values):
            yield from [_BREAK] * (position > 0)
            yield from _split(value) if split else [value]

    def _alternative(self, word: str, quoted: bool, split: bool) -> Iterator[str | None]:
        """The `word` of `${name:-word}`. Double quotes in it pair up even inside others."""
        if quoted:
            word = re.sub(r'(\\.)|"', r"\1", word)
        for piece in self._pieces(word, quoted, split):
            yield _BREAK if split and piece == " " and not re.search("['\"]", word) else piece

    def _arithmetic(self, piece: str) -> str:
        expression = self.text(piece[3:-2], quoted=True)
        if not why_unknown(expression):
            expression = re.sub(
                r"\b[A-Za-z_]\w*", lambda m: f"({self.text('$' + m[0])})", expression
            )
        if why := why_unknown(expression):
            return unknown(why)
        try:
            return str(_evaluate(ast.parse(" ".join(expression.split()), mode="eval").body))
        except (SyntaxError, ArithmeticError):
            return unknown(f"{piece} is not simple whole-number arithmetic")


def _split(value: str) -> list[str | None]:
    if why_unknown(value):
        return [value]
    return [_BREAK if part.isspace() else part for part in re.findall(r"\s+|\S+", value)]


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return node.value
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
        return _ARITHMETIC[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise SyntaxError
