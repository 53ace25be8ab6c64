"""The closing comparison in the terminal."""

from textwrap import wrap

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from fedsim_des.analysis.comparison import comparisons
from fedsim_des.analysis.folder import Folder
from fedsim_des.analysis.notes import run_notes, study_notes
from fedsim_des.analysis.tables import main_table, setup_table, tuning_table
from fedsim_des.analysis.verdict import verdict
from fedsim_des.analysis.wording import TextTable

_LEAST_NAME = 14


def print_summary(results: Folder, console: Console) -> None:
    """Print the comparison at each sweep point. Everything goes out as `Text`, so no name is read as markup."""
    last_setup = None
    for comparison in comparisons(results):
        console.print()
        if comparison.name:
            console.print(Text(comparison.name, "bold underline"))
        if (setup := setup_table(comparison)) != last_setup:
            _print_table(setup, console)
        last_setup = setup
        if tuning := tuning_table(comparison):
            _print_table(tuning, console)
        _print_table(main_table(comparison), console)
        headline, *details = verdict(comparison)
        console.print(Text(" ").join([Text(headline, "bold"), *map(Text, details)]))
        _print_notes(run_notes(comparison), console)
    _print_notes(study_notes(results), console)


def _print_table(table: TextTable, console: Console) -> None:
    rows, widths = table.rows, _widths(table.header, table.rows)
    if min(widths[0], _LEAST_NAME) + sum(width + 2 for width in widths[1:]) > console.width:
        rows = [[name, *(cell.replace(" [", "\n[") for cell in cells)] for name, *cells in rows]
        widths = _widths(table.header, rows)
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, (name, width) in enumerate(zip(table.header, widths, strict=True)):
        if index < table.labels:
            shown.add_column(Text(name), overflow="fold")
        else:
            shown.add_column(Text(name), justify="right", width=width, overflow="fold")
    for row in rows:
        shown.add_row(*map(Text, row))
    console.print(shown)
    console.print(Text(table.caption + "\n" * bool(table.caption), "dim"))


def _widths(header: list[str], rows: list[list[str]]) -> list[int]:
    """The width of each column, at which no cell wraps and its heading breaks only between words."""
    columns = zip(header, *rows, strict=True)
    return [
        max(map(len, [*wrap(name, 10, break_long_words=False), *"\n".join(cells).splitlines()]))
        for name, *cells in columns
    ]


def _print_notes(notes: list[str], console: Console) -> None:
    for note in notes:
        console.print(Text.assemble(("Note: ", "yellow"), note))
