"""Groups tokens into commands, branches and loops."""

import re
from dataclasses import dataclass, field

from rlhf.convert.shell.tokens import Token, tokenize
from rlhf.errors import InputError

_ENDS = ("", "\n", ";", ";;", "&", "&&", "||", "|", "|&", "(", ")")


@dataclass
class Command:
    line: int
    words: list[str] = field(default_factory=list)
    arrays: dict[int, list[str]] = field(default_factory=dict)
    """The elements of `NAME=(...)`, by the position of `NAME=` in `words`."""


@dataclass
class Compound:
    line: int
    kind: str
    """if, case, for, while, function, &&, ||, !, { or (."""
    blocks: list[list["Command | Compound"]]
    """For `if`: condition, then, else. For `case`: one for each of `patterns`."""
    word: str = ""
    """The subject of `case`, the variable of `for`, or the function's name."""
    patterns: list[list[str]] = field(default_factory=list)


Block = list[Command | Compound]


def parse(script: str) -> Block:
    return _Parser(script).block("")


class _Parser:
    def __init__(self, script: str) -> None:
        self._tokens = [Token("", script.count("\n") + 1), *reversed(list(tokenize(script)))]

    @property
    def _next(self) -> str:
        return self._tokens[-1].text

    def block(self, *closers: str) -> Block:
        """Stops before the closer."""
        block: Block = []
        while self._skip("\n", ";", "&") not in closers:
            block.append(self._chain())
        return block

    def _take(self, *expected: str) -> str:
        token = self._tokens[-1]
        if not token.text or (expected and token.text not in expected):
            found = repr(token.text) if token.text else "the end"
            raise InputError(f"line {token.line}: cannot read the script at {found}")
        return self._tokens.pop().text

    def _skip(self, *texts: str) -> str:
        while self._next in texts:
            self._take()
        return self._next

    def _until(self, closer: str) -> Block:
        block = self.block(closer)
        self._take()
        return block

    def _words(self, closer: str) -> list[str]:
        words = []
        while (word := self._take()) != closer:
            words += [word] * (word != "\n")
        return words

    def _chain(self) -> Command | Compound:
        left = self._pipeline()
        while self._next in ("&&", "||"):
            operator, _ = self._take(), self._skip("\n")
            left = Compound(left.line, operator, [[left], [self._pipeline()]])
        return left

    def _pipeline(self) -> Command | Compound:
        stages = [self._statement()]
        while self._next in ("|", "|&"):
            self._take()
            self._skip("\n")
            stages.append(self._statement())
        return stages[0] if len(stages) == 1 else Compound(stages[0].line, "(", [stages])

    def _statement(self) -> Command | Compound:
        line = self._tokens[-1].line
        if self._next in _ENDS and self._next != "(":
            self._take("a command")
        first = self._take()
        if first == "if":
            return self._if(line)
        if first == "case":
            return self._case(line)
        if first == "for":
            return Compound(line, "for", word=self._words("do")[0], blocks=[self._until("done")])
        if first in ("while", "until"):
            test = self._until("do")
            test = test if first == "while" else [Compound(line, "!", [test])]
            return Compound(line, "while", [test, self._until("done")])
        if first in ("{", "("):
            return Compound(line, first, [self._until("}" if first == "{" else ")")])
        if first == "!":
            return Compound(line, "!", [[self._pipeline()]])
        if first == "[[":
            return Command(line, ["[[", *self._words("]]"), "]]"])
        if first == "function" or (self._next == "(" and not first.endswith("=")):
            name = self._take() if first == "function" else first
            if self._next == "(":
                self._take()
                self._take(")")
            self._skip("\n")
            return Compound(line, "function", [[self._statement()]], name)
        return self._command(Command(line, [first]))

    def _command(self, command: Command) -> Command:
        while True:
            if self._next == "(" and re.fullmatch(r"\w+\+?=", command.words[-1]):
                self._take()
                command.arrays[len(command.words) - 1] = self._words(")")
            elif self._next in _ENDS:
                return command
            else:
                command.words.append(self._take())

    def _if(self, line: int) -> Compound:
        test, then = self._until("then"), self.block("elif", "else", "fi")
        other: Block = []
        if (closer := self._take()) != "fi":
            other = [self._if(self._tokens[-1].line)] if closer == "elif" else self._until("fi")
        return Compound(line, "if", [test, then, other])

    def _case(self, line: int) -> Compound:
        case = Compound(line, "case", [], self._take())
        self._skip("\n")
        self._take("in")
        while self._skip("\n", ";;", "(") != "esac":
            case.patterns.append([word for word in self._words(")") if word != "|"])
            case.blocks.append(self.block(";;", "esac"))
        self._take()
        return case
