"""Read a regular expression that is a sequence of character classes and literals, and its replacement."""

import functools
import re
from typing import NamedTuple

import numpy as np

from ...base.errors import Error, cause
from ...schedules.text.unicode import CODE_POINTS
from .quiet import tf
from .running import computed

_TOKEN = re.compile(
    r"""(?P<members> \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\] | \\[pPx]\{[^}]*\} | \\[pP]\w | \\x\w\w | \\[0-7]{1,3}
                     | \\[^AzbBQEC] | \. )
      | (?P<literal> [^\\()\[|*+?{^$] ) | (?P<opening> \((?:\?:|(?!\?)) ) | (?P<closing> \) )
      | (?P<other> \(\? | \\?. )""",
    re.VERBOSE | re.DOTALL,
)
_NAMES = {"|": "alternation", "(?": "flag or special group", **dict.fromkeys(("*", "+", "?", "{"), "repetition")}
_NAMES |= dict.fromkeys(("^", "$", r"\A", r"\z", r"\b", r"\B"), "anchor")
_SURROGATES = slice(0xD800, 0xE000)


class Regex(NamedTuple):
    # For each class, whether it holds each code point; and last, whether it holds the forms that only RE2 accepts.
    classes: list[np.ndarray]
    repeats: list[bool]
    # For the whole match and for each group, its first class and the one after its last.
    groups: list[list[int]]

    def pieces(self, replacement: bytes) -> tuple[bytes, list[tuple[bool, int, int]]]:
        """Return the replacement's literal bytes, and its pieces: ranges of those, or if flagged, of classes."""
        literals, pieces = b"", []
        for n, part in enumerate(re.split(rb"\\(.?)", replacement, flags=re.DOTALL)):
            if n % 2 == 0 or part == b"\\":
                pieces += [(False, len(literals), len(literals := literals + part))] * bool(part)
            elif part.isdigit() and int(part) < len(self.groups):
                pieces.append((True, self.groups[int(part)][0], self.groups[int(part)][1]))
            else:
                raise Error(f"the replacement {replacement!r} has an escape that names no group")
        return literals, pieces


def parse(pattern: bytes) -> Regex:
    text, regex, unclosed, before = (
        pattern.decode(errors="surrogateescape"),
        Regex([], [], [[0]]),
        list[list[int]](),
        "",
    )

    def refusal(what: str) -> Error:
        return Error(
            f"the regular expression {text!r} has {what}, but only literals and character classes are supported"
        )

    for token in _TOKEN.finditer(text):
        if token.lastgroup in ("members", "literal"):
            regex.classes.append(_members(token[0]))
            regex.repeats.append(False)
        elif token.lastgroup == "opening":
            unclosed.append([len(regex.classes)])
            regex.groups.extend(unclosed[-1:] * (token[0] == "("))
        elif token.lastgroup == "closing" and unclosed:
            unclosed.pop().append(len(regex.classes))
        elif token[0] == "+" and before in ("members", "literal"):
            regex.repeats[-1] = True
        else:
            raise refusal(f"the {_NAMES.get(token[0], 'syntax')} {token[0]!r}")
        before = str(token.lastgroup)
    if unclosed or not regex.classes:
        raise refusal("an unclosed group" if unclosed else "nothing to match")
    if any(
        (a & b).any() and repeats
        for a, b, repeats in zip(regex.classes, regex.classes[1:], regex.repeats, strict=False)
    ):
        raise refusal("the repetition '+' of a class that overlaps the next")
    regex.groups[0].append(len(regex.classes))
    return regex


@functools.lru_cache(maxsize=64)
def _members(atom: str) -> np.ndarray:
    """Ask TensorFlow's own RE2 which characters a class holds, by having it delete them from a text of all."""
    members = np.ones(CODE_POINTS + 1, bool)
    try:
        if len(atom.encode().decode()) == 1 and atom != ".":
            return np.arange(members.size) == ord(atom)
        alphabet = np.delete(np.arange(CODE_POINTS, dtype="<u4"), _SURROGATES).tobytes().decode("utf-32-le")
        rest = computed(lambda: tf.strings.regex_replace(alphabet, f"{atom}+", ""))
    except (tf.errors.OpError, UnicodeError) as error:
        raise Error(f"the regular expression {atom!r} is invalid: {cause(error)}") from error
    members[np.frombuffer(rest.decode().encode("utf-32-le"), "<u4")] = False
    members[_SURROGATES] = members[CODE_POINTS - 1]
    members[CODE_POINTS] = members[0x80:].all()
    return members
