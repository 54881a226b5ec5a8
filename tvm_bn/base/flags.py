"""Word advice on options. It is written with the command's flags, and shown in Python with keywords instead."""

import itertools
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_IN_COMMAND = ContextVar("in_command", default=False)
_KEYWORDS = {"shape": "shape", "constant": "constants", "output": "outputs", "input": "inputs", "tags": "tags"}
_KEYWORDS |= {"signature": "signature", "batch-size": "batch_size"}
# One word of a shell that has an equals sign, without the punctuation of the sentence around it.
_VALUE = r"""(?=(?:'[^'=]*|\S*)=)(?:'[^']*'|"'"|[\w@%+=:,./?-])+(?<![.,])"""
_FLAGS = re.compile(rf"(?<!\S)--({'|'.join(_KEYWORDS)})\b(?: {_VALUE}(?: --(?:shape|constant) {_VALUE})*)?")


def as_flags(shapes: Mapping[str, Sequence[object]], constants: Mapping[str, object] | None = None) -> str:
    """Write options ready to paste. A size is a number, `None`, or a letter for what only the user knows."""
    sizes = {name: ",".join("?" if each is None else str(each) for each in shape) for name, shape in shapes.items()}
    words = [f"--shape {shlex.quote(f'{name}={text}')}" for name, text in sizes.items()]
    words += [f"--constant {shlex.quote(f'{name}={json.dumps(x)}')}" for name, x in (constants or {}).items()]
    return " ".join(words)


@contextmanager
def in_command() -> Iterator[None]:
    token = _IN_COMMAND.set(True)
    try:
        yield
    finally:
        _IN_COMMAND.reset(token)


def worded(message: str) -> str:
    return message if _IN_COMMAND.get() else _FLAGS.sub(_as_keywords, message)


def _as_keywords(match: re.Match[str]) -> str:
    words = shlex.split(match[0])
    if len(words) == 1:
        return f"{_KEYWORDS[match[1]]}="

    def entry(flag: str, option: str) -> str:
        name, _, value = option.rpartition("=")
        if flag != "--shape":
            return f"{name!r}: {value.capitalize() if value in ('true', 'false') else value}"
        return f"{name!r}: [{value.replace('?', 'None').replace(',', ', ')}]"

    groups = itertools.groupby(zip(words[::2], words[1::2], strict=True), lambda pair: pair[0])
    return ", ".join(f"{_KEYWORDS[flag[2:]]}={{{', '.join(entry(*each) for each in pairs)}}}" for flag, pairs in groups)
