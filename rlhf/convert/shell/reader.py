"""Follows a script's assignments and branches, and collects the commands that it would run."""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping

from rlhf.convert.shell import conditions
from rlhf.convert.shell.syntax import Block, Command, Compound, parse
from rlhf.convert.shell.words import Variables, unknown, why_unknown

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[.*?\])?(\+?)=(.*)", re.S)
_DECLARERS = ("export", "declare", "typeset", "readonly", "local")
_SETTERS = ("read", "readarray", "mapfile", "getopts", "let", "eval")
_NAME = re.compile(r"[A-Za-z_]\w*")


class Reader:
    def __init__(self, script: str, environment: Mapping[str, str], arguments: list[str]) -> None:
        self.variables = Variables(environment, arguments)
        self.commands: list[tuple[int, list[str]]] = []
        """The line and the expanded words of each."""
        self.exported: dict[str, None] = {}
        self._functions: dict[str, Block] = {}
        self._ended = False
        self._block(parse(script))

    def _block(self, block: Block) -> bool | None:
        """Gives the success of the last statement, if that can be known."""
        success: bool | None = True
        for node in block:
            if not self._ended:
                success = self._command(node) if isinstance(node, Command) else self._compound(node)
        return success

    @contextlib.contextmanager
    def _doubting(self, why: str) -> Iterator[None]:
        before = self.variables.doubt
        self.variables.doubt = before or why
        yield
        self.variables.doubt = before

    def _when(self, taken: bool | None, block: Block, line: int) -> bool | None:
        if taken is not None:
            return self._block(block) if taken else None
        with self._doubting(f"under a condition on line {line} that only a run could decide"):
            return self._block(block)

    def _compound(self, node: Compound) -> bool | None:
        first, *rest = node.blocks or [[]]
        match node.kind:
            case "if":
                taken = self._block(first)
                self._when(taken, rest[0], node.line)
                self._when(conditions.negate(taken), rest[1], node.line)
            case "&&" | "||":
                left = self._block(first)
                goes_on = left if node.kind == "&&" else conditions.negate(left)
                return conditions.combine(node.kind, left, self._when(goes_on, rest[0], node.line))
            case "case":
                self._case(node)
            case "for" | "while" if node.kind == "for" or self._block(first) is not False:
                with self._doubting(f"in the loop on line {node.line}"):
                    self.variables.set(node.word, [])
                    self._block(node.blocks[-1])
            case "function":
                self._functions[node.word] = first
            case "(":
                outer = copy.copy(self.variables.values), self._ended
                self._block(first)
                self.variables.values, self._ended = outer
            case "{":
                return self._block(first)
            case "!":
                return conditions.negate(self._block(first))
        return None

    def _case(self, node: Compound) -> None:
        unmatched: bool | None = True
        for patterns, block in zip(node.patterns, node.blocks, strict=True):
            hit: bool | None = False
            for pattern in patterns:
                found = conditions.matches(self.variables, node.word, pattern)
                hit = conditions.combine("||", hit, found)
            self._when(conditions.combine("&&", unmatched, hit), block, node.line)
            unmatched = conditions.combine("&&", unmatched, conditions.negate(hit))

    def _command(self, command: Command) -> bool | None:
        words, variables = command.words, self.variables
        if words[0] in ("[", "[[", "test"):
            inside = words[1:] if words[0] == "test" else words[1:-1]
            return conditions.decide(variables, inside, globs=words[0] == "[[")
        start = next((i for i, word in enumerate(words) if not _ASSIGNMENT.match(word)), None)
        if start is None or words[0] in _DECLARERS:
            for position, word in enumerate(words):
                self._assign(word, command.arrays.get(position))
            prefix = words[1:] if words[0] == "export" else []
        else:
            prefix = words[:start]
        self.exported |= {name[0]: None for word in prefix if (name := _NAME.match(word))}
        if start is None or words[0] in _DECLARERS:
            return None
        if (
            words[start].startswith("((")
            or words[start] in _SETTERS
            or words[:2] == ["printf", "-v"]
        ):
            self._lose(" ".join(words[start:]), command.line)
            return None
        fields = variables.fields(words[start:])
        return self._call(command.line, fields) if fields else None

    def _assign(self, word: str, array: list[str] | None) -> None:
        variables = self.variables
        if not (match := _ASSIGNMENT.match(word)):
            return
        name, index, adds, value = match.groups()
        before = (variables.get(name) or []) if adds else []
        if index:
            variables.set(name, [unknown(f"{name}{index}= is not understood")])
        elif array is not None:
            variables.set(name, before + variables.fields(array))
        else:
            variables.set(name, ["".join(before[:1]) + variables.text(value), *before[1:]])

    def _lose(self, text: str, line: int) -> None:
        """Forget every variable that a statement which is not understood may have set."""
        for name in re.findall(r"(?<![$\w{-])[A-Za-z_]\w*", text):
            self.variables.values[name] = [unknown(f"line {line} may set ${name}")]

    def _call(self, line: int, fields: list[str]) -> bool | None:
        variables, arguments = self.variables, self.variables.values["@"]
        match fields:
            case [":" | "true" | "false" as name, *_]:
                return name != "false"
            case ["exit", *_]:
                self._ended = not variables.doubt
            case ["shift", *count] if re.fullmatch(r"\d*", "".join(count)):
                doubtful = any(map(why_unknown, arguments))
                variables.set("@", arguments if doubtful else arguments[int("".join(count) or 1) :])
            case ["set", "--", *rest]:
                variables.set("@", rest)
            case ["unset", *names]:
                for name in names:
                    variables.set(name, [])
            case [name, *rest] if name in self._functions:
                body, variables.values["@"] = self._functions.pop(name), rest  # No recursion.
                with self._doubting(f"in the function {name}"):
                    self._block(body)
                self._functions[name], variables.values["@"] = body, arguments
            case _:
                self.commands.append((line, fields))
        return None
