"""A table with notes under it, as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Sequence
from typing import NamedTuple

from dask_devbuf._monitor.words import LONGEST_NAME, printable, short_names

_TABLE = "border-collapse: collapse; font-variant-numeric: tabular-nums; margin-top: 1em"
#: Translucent grey suits light and dark notebooks alike.
_CELL = "padding: 0.3em 0.7em; white-space: nowrap; border-bottom: 1px solid rgba(128,128,128,0.35)"
_NOTE = "margin: 0.5em 0.7em; opacity: 0.75"
_VERDICT = "margin: 0.7em; padding: 0.3em 0.7em; border-left: 4px solid #e6851f"


class ReportTable(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    #: The columns after these hold figures, and are aligned to the right.
    text_columns: int = 1
    #: Notes that come first, and stand out.
    alerts: Sequence[str] = ()
    #: A cell with more characters is cut in the middle.
    longest: int = LONGEST_NAME

    def as_text(self) -> str:
        rows = [list(map(printable, row)) for row in (self.headings, *self._short_rows())]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<' if i < self.text_columns else '>'}{w}" for i, w in enumerate(widths)]
        lines = ["  ".join(map(format, row, formats)) for row in rows] if self.rows else []
        return "\n".join([*lines, *map(printable, (*self.alerts, *self.notes))])

    def as_html(self) -> str:
        head = self._html_row(self.headings, self.headings, "th")
        pairs = zip(self.rows, self._short_rows(), strict=True)
        body = "".join(self._html_row(cells, shorts, "td") for cells, shorts in pairs)
        notes = "".join(
            f'<p style="{style}; overflow-wrap: anywhere">{html.escape(printable(note))}</p>'
            for style, group in ((_VERDICT, self.alerts), (_NOTE, self.notes))
            for note in group
        )
        table = f'<table style="{_TABLE}"><thead>{head}</thead><tbody>{body}</tbody></table>'
        return f'<div style="overflow-x: auto">{table}</div>{notes}' if self.rows else notes

    def _short_rows(self) -> list[list[str]]:
        short = short_names((cell for row in self.rows for cell in row), self.longest)
        return [[short[cell] for cell in row] for row in self.rows]

    def _html_row(self, cells: Sequence[str], shorts: Sequence[str], tag: str) -> str:
        inner = []
        for i, (cell, short) in enumerate(zip(cells, shorts, strict=True)):
            side = "left" if i < self.text_columns else "right"
            title = f' title="{html.escape(printable(cell))}"' if short != cell else ""
            text = html.escape(printable(short))
            inner.append(f'<{tag} style="{_CELL}; text-align: {side}"{title}>{text}</{tag}>')
        return f"<tr>{''.join(inner)}</tr>"
