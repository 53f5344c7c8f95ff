"""Finds the answer that a text commits to. It reads text only, and knows no mathematics.

An answer is a list of parts. Alternatives come back together, so `17 or 18` never equals 18.
"""

import re
from typing import NamedTuple

HEDGE = re.compile(
    r"\b(?:maybe|perhaps|possibly|alternatively|(?:another|other) (?:possib\w+|answer|guess)"
    r"|(?:could|might|may)(?: also)? be(?! [a-z]{2}))\b",
    re.I,
)

_BOX = re.compile(
    r"\\boxed +(?P<bare>[^\s{}$]+)|(?P<box>\\(?:boxed|fbox|framebox)\s*\{)|\\[{}]|[{}]"
)
_TAGGED = re.compile(
    r"(?:<answer>|<\|begin_of_box\|>)((?:(?!<answer>|<\|begin_of_box).)*?)"
    r"(?:</answer>|<\|end_of_box\|>)",
    re.DOTALL,
)
_MARK = re.compile(
    r"####(?! *\**(?:[a-z]{2}|\d+\. +\S).*\n)"  # Not a Markdown heading, such as `#### Step 1`.
    r"|<answer>"  # Left open, as by rollout.stop=</answer>.
    r"|\bfinal answer\**[ \t]*\n|\banswers?\**:"
    r"|\banswer(?= (?:\$|\\[(\[]))|\banswers?\s+(?:is|are)\b(?!\s+(?:indeed )?(?:correct|right)\b)",
    re.I,
)
_MATHS = (
    r"\$\$(?s:.{1,2000}?)\$\$|\\\[(?s:.{1,2000}?)\\\]|\\\(.{1,2000}?\\\)"
    r"|(?<![\\\d])\$(?!\d[\d,.]* (?:[-+*/x=] \$|[a-z]{2}))(?:\\.|[^$\\\n]){1,2000}\$(?!\d)"
    r"|\\(?:text[a-z]*|math[a-z]+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[A-Za-z]+"
)
"""LaTeX, in which letters are not words. The dollars of `$5 and $6` are money."""
_WORD = re.compile(
    rf"{_MATHS}|(?:(?<![\w^+*/=])|(?<=[*/])(?=[A-Za-z]{{3}}))(?!(?:and|or|percent|sqrt|pi|sin|cos|tan|log|ln|exp)\b)"
    r"(?!\w\w [-+] )(?!(?<=[-+] )\w\w\b)"  # The products in `ab + bc`.
    r"(?P<word>[^\W\d_]{2,}(?:['-][^\W\d_]+)*|[Ia](?= [a-z]{3}))(?![\w^(+=])"
)
_SENTENCE_END = re.compile(rf"{_MATHS}|(?P<end>[.?!](?<![\dn)]!|\.\.)\**(?:\s+|\Z)|\n\s*)")
_OR = re.compile(r"(?<![a-z])(?:or|either|otherwise|unless)(?![a-z])", re.I)
_SECOND_GUESS = re.compile(rf"{HEDGE.pattern}|^\W*(?:or|otherwise|(?:option|guess) \w)\b", re.I)
_RIVAL_BEFORE = re.compile(r"(?:^|[\s$(])(-?\d+)[$\\) ]* or [$\\( ]*\Z")
_RIVAL_AFTER = re.compile(
    r"[$\\)(\],.\s]*(?:(?:or|maybe|perhaps|possibly) )+[$\\( ]*(-?\d+)[$\\) ]*"
    r"(?:\.?\Z|\.?\n|\. |or )",
    re.I,
)
_DOUBT = re.compile(
    r"(?:\b(?:not|never|than|least|most|between|or|over|under|above|below"
    r"|minus|negative|twice|(?:half|root|square) of)|n't)(?: be)?\W*\Z",
    re.I,
)
"""Words before a value that deny it, bound it or change it."""
_VERB = re.compile(
    r"(?:\b(?:is|are|was|be|equals?|gets?|gives?|ha[sd]|have)|:)"
    r"(?: (?:equal|to|exactly|about|approximately|therefore|thus|indeed|also))*[\s*:]*\Z"
)
_CONDITION = re.compile(r"\b(?:when|where|if|for|at|that|with|equation)\W*\Z")
_FINAL_ANSWER_IS = re.compile(r"(?:final answer is[:* ]*|<answer>\s*)(?=[-\d$]|\\[(\[a-z])", re.I)
_SCALE = re.compile(
    r"[\s*]*(?:hundred|thousand|[mb]illion|dozen|squared|cubed|halves|third|quarter|\w+(?<!mon)ths"
    r"|plus|minus|over|factorial|(?:to|times|(?:divided|multiplied) by) \d|(?:and )?a half)s?"
    r"(?![a-z])"
)
"""Words after a value that change it."""
_FOLLOWS = re.compile(
    r"\b(?:so|thus|hence|therefore|since|because|get|gives?|means|total|sum|answer"
    r"|wait|no|not|actually|wrong|correct\w*)\b|\\(?:implies|Rightarrow|therefore)",
    re.I,
)
"""What follows is derived from an earlier result, or corrects it."""
_CASE = re.compile(r"\W*if\b", re.I)
_QUOTING = re.compile(r"question|problem|example|format|given|\bask|\blike\b|such as|\?", re.I)
_BARE_SUM = re.compile(r"\$?[\d.]+(?: ?[-+*] ?[\d.]+)+\$?")
"""Arithmetic that is not worked out, as in an echo of the question."""
_FILLER = {"the", "final", "answer", "is", "it"}


class TextRange(NamedTuple):
    start: int
    end: int
    content: str


def final_answers(reply: str) -> list[list[str]]:
    """The answer that a reply ends on; then all its boxes, for a question of several parts."""
    filled = [box for box in boxes(reply) if not is_blank(box.content)]
    tags = _tags(reply)
    # A tag without a value, ahead of a box, only quotes the format.
    if tags and (_values(tags[-1].content) or not filled or filled[-1].start < tags[-1].end):
        parts = [part for tag in _last_group(reply, tags) for part in _tagged_answer(tag)]
        return [parts + _unboxed_rivals(reply, tags[-1])]
    if filled and not _FINAL_ANSWER_IS.search(reply, filled[-1].end):
        rivals = _unboxed_rivals(reply, filled[-1])
        groups = _last_group(reply, filled), filled
        return [[box.content for box in group] + rivals for group in groups]
    marked = _after_last_mark(reply)
    return [_conclusion(reply) if marked is None else marked]


def marked_answer(solution: str) -> list[str] | None:
    """All that a worked solution marks as its answer; None if it has no mark."""
    if tags := _tags(solution):
        return [part for tag in tags for part in _tagged_answer(tag)]
    last_line = solution.rpartition("\n")[2]
    if last_line.startswith("####") and not boxes(last_line):
        return [last_line.lstrip("# ")]
    if found := boxes(solution):
        return [box.content for box in found if not is_blank(box.content)]
    return _after_last_mark(solution)


def boxes(text: str) -> list[TextRange]:
    r"""Each closed `\boxed{...}`; of nested ones, the inner."""
    found: list[TextRange] = []
    opened: list[re.Match[str]] = []
    for match in _BOX.finditer(text):
        if match["bare"]:
            found.append(TextRange(*match.span(), match["bare"].rstrip(".,")))
        elif match["box"] or match[0] == "{":
            opened.append(match)
        elif match[0] == "}" and opened:
            box = opened.pop()
            if box["box"] and not (found and found[-1].start > box.start()):
                found.append(
                    TextRange(box.start(), match.end(), text[box.end() : match.start()].strip())
                )
    return found


def is_blank(formula: str) -> bool:
    """Nothing but spacing and punctuation, as in a box to be filled in."""
    spacing = r"\\phantom\{[^{}]*\}|\\(?:text|q?quad|[lc]?dots|[,;! ()\[\]])|[\s{}$?._]"
    return re.sub(spacing, "", formula) in ("", "[]")


def words(text: str) -> list[re.Match[str]]:
    """The words of prose: not LaTeX, variables, or the `and` and `or` of a list."""
    return [match for match in _WORD.finditer(text) if match["word"]]


def _tags(text: str) -> list[TextRange]:
    return [
        TextRange(*m.span(), m[1].strip()) for m in _TAGGED.finditer(text) if not is_blank(m[1])
    ]


def _tagged_answer(tag: TextRange) -> list[str]:
    return final_answers(tag.content)[0] or [tag.content]


def _last_group(text: str, spans: list[TextRange]) -> list[TextRange]:
    """The last span, with those that are offered beside it."""
    first = len(spans) - 1
    while first:
        earlier = spans[first - 1]
        lead = text[spans[first - 2].end if first > 1 else 0 : earlier.start]
        if not _side_by_side(lead, text[earlier.end : spans[first].start]):
            break
        first -= 1
    return spans[first:]


def _unboxed_rivals(text: str, box: TextRange) -> list[str]:
    r"""The 17 of `\boxed{18} or 17`. Only whole numbers: `\boxed{1/3} or 0.33` is no hedge."""
    found = _RIVAL_BEFORE.search(text[: box.start][-60:]), _RIVAL_AFTER.match(text, box.end)
    return [rival[1] for rival in found if rival] if box.content.lstrip("-").isdigit() else []


def _side_by_side(lead: str, gap: str) -> bool:
    """Whether two boxes are offered together. `lead` comes before the first, `gap` between them.

    They are not if the first is a quotation, a step of the work, or a result since corrected.
    """
    follows, opening = _FOLLOWS.search(gap), "".join(_sentences(lead)[-1:])
    gap = re.sub(r"\\(?:text|mbox)\{([^{}]*)\}|\\[A-Za-z]+|\\[()\[\]]|\$", r" \1 ", gap)
    sentences = re.split(r"[.?!]\s+|\n\s*", gap.strip(" "))
    said = {word[0].lower() for word in words(gap)} - _FILLER
    is_quoted = _QUOTING.search(opening + gap)
    if len(sentences) == 1:
        if _OR.search(gap) or HEDGE.search(gap) or "either" in opening.lower().split()[-3:]:
            return True
        if (is_quoted and "answer" in gap) or ("=" in gap and not re.search(r"[,;]|\band\b", gap)):
            return False
        is_list = not said or (len(said) <= 3 and bool(re.search(r"\band\b", gap)))
        return is_list or not (is_quoted or follows)
    nearest = next((sentence for sentence in reversed(sentences) if sentence.strip()), "")
    if _SECOND_GUESS.search(nearest) or (_CASE.match(opening) and _CASE.match(nearest)):
        return True
    return not said and "=" not in gap and not is_quoted


def _sentences(text: str) -> list[str]:
    """Lines count as sentences, but a displayed formula stays with the line that leads to it."""
    text = re.sub(r"(?<=[^.\s]) *\n\s*+(?=\$\$[^$]+\$\$|\\\[)", " ", text)
    ends = [match.end() for match in _SENTENCE_END.finditer(text) if match["end"]]
    pieces = (text[a:b].strip() for a, b in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def _after_last_mark(text: str) -> list[str] | None:
    """What follows `####`, `answer is` or `Answer:`, with any second guess at it."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    stated, *rest = _sentences(text[marks[-1].end() :].lstrip("*: \n")) or [""]
    lead = text[: marks[-1].start()]
    if re.search(r"\b(?:or|maybe|perhaps)(?: the)?(?: final)? \Z", lead[-30:], re.I):
        return []
    if values := _values(stated):
        leads = not words(stated[: values[0].start])
        parts = _committed(stated, values[0] if leads else _asserted(stated, values) or values[-1])
    else:
        parts = [stated.strip("*. ")] if stated else []
    guesses = [_values(sentence) for sentence in rest[:3] if _SECOND_GUESS.search(sentence)]
    return parts and parts + [v.content.rpartition("=")[2] for guess in guesses for v in guess]


def _conclusion(text: str) -> list[str]:
    """The value in the last sentence of a reply that marks no answer."""
    *earlier, last = _sentences(text) or [""]
    if earlier and not _values(last) and re.search(r"\b(?:hope|let me know)\b", last, re.I):
        last = earlier.pop()
    values = _values(last)
    if values and _BARE_SUM.fullmatch(values[-1].content):
        return []
    if not values:
        return [] if earlier or len(words(last)) > 3 or not last else [last.strip("*. ")]
    if not words(last):
        ends_a_list = earlier and not words(earlier[-1]) and "=" not in last
        return [] if ends_a_list else _committed(last, values[0])
    value = _asserted(last, values)
    if not value and len(values) == 1 and (last.endswith(".") or not words(last[: values[0].end])):
        value = values[0]
    return _committed(last, value) if value else []


def _values(sentence: str) -> list[TextRange]:
    """The stretches of mathematics between a sentence's words."""
    edges = [0, *(edge for word in words(sentence) for edge in word.span()), len(sentence)]
    found = []
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        content = re.sub(r"\b(?:and|or)\Z", "", sentence[start:end].strip("*:;,\"' \n"))
        content = content.rstrip("*.,(/ ")
        if re.search(r"[\d$\\=π∞]", content):
            start = sentence.index(content, start)
            found.append(TextRange(start, start + len(content), content))
    return found


def _asserted(sentence: str, values: list[TextRange]) -> TextRange | None:
    """The last value after a verb such as `is`, or the last equation. Conditions rank last."""
    for value in reversed(values):
        before = sentence[max(value.start - 60, 0) : value.start]
        if _VERB.search(before) or ("=" in value.content and not _CONDITION.search(before)):
            return value
    return values[-1] if "=" in values[-1].content else None


def _committed(sentence: str, value: TextRange) -> list[str]:
    """The value, unless the words around it doubt it or change it, as `million` does."""
    before, after = sentence[: value.start], sentence[value.end :]
    has_rival = re.search(
        r"^\W*(?:\w+\W+){0,2}or\b|\bor\W*\d|^\W*(?:no|wait|unless)\b", after, re.I
    )
    follows_rival = re.match(r"or\b", value.content) or re.search(r"\d.*\bor\b", before[-25:])
    in_doubt = HEDGE.search(sentence) or _DOUBT.search(before[-20:]) or sentence.endswith("?")
    return [] if has_rival or follows_rival or in_doubt or _SCALE.match(after) else [value.content]
