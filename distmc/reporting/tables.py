"""Formats a comparison as CSV, Markdown and LaTeX tables."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from distmc.evaluation.comparison import Comparison

_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {char: rf"\{char}" for char in "&%$#_{}"} | {"±": r"$\pm$", "[": "{[}"}


def format_results_csv(comparison: Comparison) -> str:
    """Return the content of results.csv: one row per run of `comparison`."""
    runs = comparison.results
    rows = [{"data": r.data, "config": r.config, "seed": r.seed} | r.figures for r in runs]
    return _format_csv(rows)


def format_summary_csv(comparison: Comparison) -> str:
    """Return the content of summary.csv: one row per data set and config of `comparison`."""
    rows = []
    for summary in comparison.summaries:
        row: dict[str, Any] = {"data": summary.data, "config": summary.config}
        for name, (mean, margin) in summary.figures.items():
            row |= {name: mean, f"{name}_margin": margin}
        gap = dict(zip(("gap", "gap_low", "gap_high"), summary.gap or (None,) * 3, strict=True))
        rows.append(row | gap | {"verdict": summary.verdict})
    return _format_csv(rows)


def build_summary_table(comparison: Comparison) -> list[list[str]]:
    """Return a header, then a row of formatted cells per data set and config."""
    summaries = comparison.summaries
    names = [n for n in summaries[0].figures if all(n in s.figures for s in summaries)]
    rows = [["data", "config", *names, f"{comparison.metric} minus the best", "verdict"]]
    for summary in summaries:
        cells = (_format_mean(*summary.figures[n], 1 if n == "seconds" else 4) for n in names)
        gap = "{:.4f} ({:.4f} to {:.4f})".format(*summary.gap) if summary.gap else ""
        rows.append([summary.data, summary.config, *cells, gap, summary.verdict])
    return rows


def format_markdown_rows(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the lines of a Markdown table of `header` and `rows`. Cells are not escaped."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def format_markdown(comparison: Comparison) -> str:
    """Return the content of summary.md: the summary table and the significance results."""
    header, *rows = (list(map(_escape_markdown, row)) for row in build_summary_table(comparison))
    verdicts = map(_escape_markdown, comparison.describe_significance())
    return "\n".join([*format_markdown_rows(header, rows), "", *verdicts, ""])


def format_latex(comparison: Comparison) -> str:
    """Return the summary as a `tabular` environment, which requires the booktabs package."""
    table, escapes = build_summary_table(comparison), str.maketrans(_LATEX_ESCAPES)
    header, *rows = (" & ".join(cell.translate(escapes) for cell in row) + r" \\" for row in table)
    begin = rf"\begin{{tabular}}{{ll{'r' * (len(table[0]) - 3)}l}}"
    lines = [begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_|<>\[\]&]", r"\\\g<0>", text)


def _format_mean(mean: float, margin: float | None, digits: int) -> str:
    return f"{mean:.{digits}f}" + ("" if margin is None else f" ± {margin:.{digits}f}")


def _format_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    buffer, columns = io.StringIO(), dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(buffer, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


FORMATTERS = {
    "results.csv": format_results_csv,
    "summary.csv": format_summary_csv,
    "summary.md": format_markdown,
    "summary.tex": format_latex,
}
