"""`report.html`: one file, with no script and nothing to fetch."""

from base64 import b64encode
from io import BytesIO
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from fedsim_des.analysis.analyses import Analyses
from fedsim_des.analysis.comparison import comparisons
from fedsim_des.analysis.notes import run_notes, study_notes
from fedsim_des.analysis.sections import SECTIONS, Picture, overview, tables
from fedsim_des.analysis.verdict import sweep_verdict, verdict

_DETAILED_POINTS = 4
"""Later sweep points get their verdict and table only, so that a large sweep's report stays quick and small."""


def write_report(results: Analyses) -> Path:
    """Write `report.html` and `loss.png` into the result folder, and return the report's path."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"svg": _data_address, "verdict": verdict, "notes": run_notes}
    environment.tests["picture"] = lambda block: isinstance(block, Picture)
    compared = comparisons(results)
    details = [
        {title: blocks for title, section in SECTIONS.items() if (blocks := list(section(results, comparison)))}
        for comparison in compared[:_DETAILED_POINTS]
    ]
    details += [{"Comparison": list(tables(comparison))} for comparison in compared[_DETAILED_POINTS:]]
    scenario = results.folder / "scenario.yaml"
    page = environment.get_template("report.html.j2").render(
        manifest=results.manifest,
        methods=results.methods,
        notes=study_notes(results),
        sweep_verdict=sweep_verdict(compared),
        overview=list(overview(results)),
        points=list(zip(compared, details, strict=True)),
        detailed=_DETAILED_POINTS,
        scenario=scenario.read_text(encoding="utf-8") if scenario.is_file() else "",
    )
    results.plot.loss().savefig(results.folder / "loss.png", dpi=200)
    path = results.folder / "report.html"
    path.write_text(page, encoding="utf-8")
    return path


def _data_address(figure: Figure) -> str:
    image = BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}):
        figure.savefig(image, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + b64encode(image.getvalue()).decode()
