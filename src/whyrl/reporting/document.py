"""The content of a report as plain data. The field names are stored keys of report.html."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from tabulate import tabulate

#: A chart or player as JSON. Its "kind" selects the code that draws it, on the page and in Matplotlib.
type Exhibit = Mapping[str, Any]

_MAX_PRINTED_ROWS = 40
_TEXT_WIDTH = 100


class Table(NamedTuple):
    """Column names, and rows of formatted cells."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def drop_column(self, column: str) -> Table:
        """Return a copy without the column named `column`."""
        index = self.header.index(column)
        header, *rows = ([*row[:index], *row[index + 1 :]] for row in (self.header, *self.rows))
        return Table(header, rows)

    def to_text(self, max_rows: int = _MAX_PRINTED_ROWS) -> str:
        """Return the first `max_rows` rows as aligned text, and the number of rows that were left out."""
        text = tabulate(self.rows[:max_rows], self.header, disable_numparse=True)
        if len(self.rows) > max_rows:
            text += f"\n... and {len(self.rows) - max_rows:,} more; --json gives all."
        return text


class Section(NamedTuple):
    """A titled part of a report. It is false, and is not shown, if it has no content.

    Attributes:
        title: The heading.
        lines: Bullet points.
        table: A table, shown last.
        exhibits: Charts and players, which the text leaves out.
        caption: Help under the heading, which the text leaves out.
        printed: The number of lines and of rows that the text shows. With 0 it leaves the section out.
        on_page: Whether the HTML page shows the section.
        line_groups: For each of `lines`, the value in the table's "group" column that a click filters by.
    """

    title: str
    lines: Sequence[str] = ()
    table: Table | None = None
    exhibits: Sequence[Exhibit] = ()
    caption: str = ""
    printed: int = _MAX_PRINTED_ROWS
    on_page: bool = True
    line_groups: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.lines or self.exhibits or (self.table and self.table.rows))

    def to_text(self) -> str:
        """Return the section for a terminal."""
        parts = [self.title if self.title.endswith(".") else f"{self.title}:"]
        parts.append(format_bullets(self.lines[: self.printed]))
        if self.table and self.table.rows:
            parts.append(self.table.to_text(self.printed))
        return "\n".join(filter(None, parts))


class Document(NamedTuple):
    """A whole report.

    Attributes:
        title: The main finding, in a sentence.
        basis: The evidence behind it, in a few sentences.
        verified: Whether experiments back it.
        sections: The body.
        notes: Warnings for the user.
        meanings: Definitions of the terms that the report uses.
        assumptions: What was inferred, and the seeds. Only the page shows them.
    """

    title: str
    basis: str
    verified: bool
    sections: Sequence[Section]
    notes: Sequence[str] = ()
    meanings: Sequence[str] = ()
    assumptions: Sequence[str] = ()

    def to_text(self) -> str:
        """Return the report for a terminal."""
        sections = [section.to_text() for section in self.sections if section and section.printed]
        footer = "\n".join([*self.meanings, *self.notes])
        return "\n\n".join(filter(None, [f"{self.title}\n{self.basis}", *sections, footer]))

    def iterate_exhibits(self) -> Iterator[Exhibit]:
        """Yield the exhibits of all sections, in order."""
        for section in self.sections:
            yield from section.exhibits

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Return the document that `to_json_value` turned into `fields`."""
        sections = []
        for section in fields["sections"]:
            table = Table(**section["table"]) if section["table"] else None
            sections.append(Section(**section | {"table": table}))
        return cls(**{**fields, "sections": sections})


def format_bullets(lines: Sequence[str]) -> str:
    """Return `lines` as a wrapped bullet list."""
    return "\n".join(
        textwrap.fill(
            line, _TEXT_WIDTH, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False
        )
        for line in lines
    )


def to_json_value(value: Any) -> Any:
    """Return `value` with named tuples as dicts, and tuples and arrays as lists, recursively."""
    if hasattr(value, "_asdict"):
        return {key: to_json_value(item) for key, item in value._asdict().items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
