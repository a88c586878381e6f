"""The study's tables, models by databases, as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

TITLES = {
    "arr": "ARR (%)",
    "eer": "EER (%) over all pairs",
    "eer_best_match": "EER (%) over each enrolled palm's best match",
    "tar": "TAR (%) at a FAR of {far:g}",
}
_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    cells: list[list[str]]  # the header first
    intervals: list[list[str]]  # beside each cell below it

    def as_csv(self) -> str:
        """Return the table as CSV. A name that would read as a formula gets an apostrophe."""
        safe = ([re.sub(r"^(?=\s*[=+\-@])", "'", cell) for cell in row] for row in self.cells)
        text = io.StringIO()
        csv.writer(text).writerows(safe)
        return "\ufeff" + text.getvalue()  # by which Excel knows UTF-8

    def as_markdown(self) -> str:
        rows = [[re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", x) for x in row] for row in self.cells]
        lines = [f"| {' | '.join(row)} |" for row in rows]
        return "\n".join([self.title, "", lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])

    def as_latex(self) -> str:
        escapes = str.maketrans(_LATEX)
        lines = [" & ".join(x.translate(escapes) for x in row) + r" \\" for row in self.cells]
        return "\n".join(
            [
                r"\begin{table}",
                rf"\caption{{{self.title.translate(escapes)}}}",
                rf"\begin{{tabular}}{{lll{'r' * (len(self.cells[0]) - 3)}}}",
                r"\hline",
                lines[0],
                r"\hline",
                *lines[1:],
                r"\hline",
                r"\end{tabular}",
                r"\end{table}",
                "",
            ]
        )


def _entry(row: dict[str, Any] | None, measure: str) -> tuple[str, str]:
    """Return a row's measure and its interval as percentages, or blanks if there is no row."""
    if row is None:
        return "", ""
    digits = 4 if measure.startswith("eer") else 2
    value, low, high = (f"{100 * row[measure + end]:.{digits}f}" for end in ("", "_low", "_high"))
    return value, f"{low} to {high}"


def tables(results: pa.Table) -> Iterator[Table]:
    everything = results.to_pylist()
    for protocol in dict.fromkeys(row["protocol"] for row in everything):
        rows = {(r["model"], r["database"]): r for r in everything if r["protocol"] == protocol}
        models = {model: row for (model, _), row in rows.items()}
        databases = list(dict.fromkeys(database for _, database in rows))
        for measure, title in TITLES.items():
            cells = [["Model", "Pretrained", "Approximate", *databases]]
            intervals = []
            for model, about in models.items():
                flags = ["yes" if about[name] else "no" for name in ("pretrained", "approximate")]
                entries = [_entry(rows.get((model, database)), measure) for database in databases]
                cells.append([model, *flags, *(value for value, _ in entries)])
                intervals.append(["", "", "", *(interval for _, interval in entries)])
            cells = [[" ".join(cell.split()) for cell in row] for row in cells]
            heading = f"{title.format(far=everything[0]['far'])}, {protocol} protocol"
            yield Table(f"{measure}-{protocol}", heading, cells, intervals)
