"""Render reports as tables for a terminal or a notebook. Names from a model are escaped in both."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass

from .flags import worded


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]


def printable(value: object) -> str:
    """Escape control characters, since a terminal would obey them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(value))


def as_text(parts: Sequence[Table | str]) -> str:
    from rich import box, console, table, text

    # Wide enough that a name is never wrapped, and can be copied.
    screen = console.Console(file=(output := io.StringIO()), width=10_000, color_system=None, force_jupyter=False)
    for part in parts:
        if isinstance(part, str):
            screen.print(text.Text(printable(worded(part))))
            continue
        grid = table.Table(*part.headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in part.rows:
            grid.add_row(*(text.Text(printable(cell)) for cell in row))
        screen.print(text.Text(part.title), grid, "", sep="\n")
    return "\n".join(line.rstrip() for line in output.getvalue().rstrip().splitlines())


def as_html(parts: Sequence[Table | str]) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(printable(cell))}</{tag}>' for cell in cells)}</tr>"

    def render(part: Table | str) -> str:
        if isinstance(part, str):
            return f"<p>{html.escape(printable(worded(part)))}</p>"
        rows = "".join(row(cells, "td") for cells in part.rows)
        return f"<table><caption>{html.escape(part.title)}</caption>{row(part.headers, 'th')}{rows}</table>"

    return "".join(map(render, parts))


class Report:
    def _parts(self) -> list[Table | str]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())
