"""A study's results for a paper: the summary as CSV and LaTeX, the figures as PDF, and a Chrome trace."""

import re
from collections.abc import Iterator
from pathlib import Path

from matplotlib import rc_context

from fedsim_des.analysis.analyses import Analyses
from fedsim_des.analysis.comparison import Comparison, comparisons
from fedsim_des.analysis.latex import latex_table
from fedsim_des.analysis.sections import SECTIONS, Picture, overview
from fedsim_des.analysis.tables import main_table
from fedsim_des.core.errors import InputError


def export(results: Analyses, folder: str | Path) -> list[Path]:
    """Write `summary.csv`, `summary.tex`, a PDF of each of the report's figures, and `trace.json`; return the files.

    The trace is of the run in the report's first timeline.
    With a sweep, a point's figures are named `point-N-...`, and the CSV's `point` column gives N.
    """
    folder = Path(folder).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot export into {folder}: {error.strerror}") from None
    compared, rows = comparisons(results), results.summary()
    if results.sweep:
        rows.insert(0, "point", results.points_of(rows))
    files = [folder / "summary.csv", folder / "summary.tex"]
    rows.astype(object).map(_spreadsheet_text).to_csv(files[0], index=False, lineterminator="\r\n")
    files[1].write_text("\n".join(latex_table(main_table(each), each.name) for each in compared), encoding="ascii")
    for name, picture in _pictures(results, compared):
        files.append(folder / (re.sub(r"[^\w-]", "_", name) + ".pdf"))
        # Publishers refuse the default Type 3 fonts.
        with rc_context({"pdf.fonttype": 42}):
            picture.figure.savefig(files[-1], metadata={"CreationDate": None})
    if compared:
        files.append(results.chrome_trace(folder / "trace.json", compared[0].leader, point=compared[0].point))
    return files


def _pictures(results: Analyses, compared: list[Comparison]) -> Iterator[tuple[str, Picture]]:
    yield from ((picture.name, picture) for picture in overview(results))
    for comparison in compared:
        prefix = f"point-{comparison.point}-" if results.sweep else ""
        for section in SECTIONS.values():
            blocks = section(results, comparison)
            yield from ((prefix + block.name, block) for block in blocks if isinstance(block, Picture))


def _spreadsheet_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
