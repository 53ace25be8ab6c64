"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import gc
import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim_des import __version__
from fedsim_des.core.errors import InputError

if TYPE_CHECKING:
    from fedsim_des.calibration.keys import Fitted

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

ScenarioName = Annotated[str, typer.Argument(metavar="SCENARIO", help="A YAML file, or a packaged scenario's name.")]
ResultFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A result folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace the value at a dotted key. Repeatable.")
]
Device = Annotated[str, typer.Option(metavar="D", help="Where to train: cpu, cuda or cuda:N.")]
TimingOnly = Annotated[bool, typer.Option("--timing-only", help="Simulate the timeline alone, with no training.")]


@contextmanager
def _loading() -> Iterator[None]:
    """The libraries hold no garbage, and would be scanned again and again: as they load, and at exit."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _show_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Simulate federated learning: which method reaches the target soonest, and at what cost?"""


@app.command()
def run(
    scenario: ScenarioName,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The result folder.", show_default="runs/NAME")
    ] = None,
    overrides: Overrides = None,
    workers: Annotated[int | None, typer.Option(metavar="N", help="Cores to use.", show_default="all")] = None,
    device: Device = "cpu",
    engine: Annotated[str, typer.Option(metavar="E", help="auto, or reference for plain autograd.")] = "auto",
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run on.")] = None,
    timing_only: TimingOnly = False,
    no_report: Annotated[bool, typer.Option("--no-report", help="Write no report.html or plot.")] = False,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write to DIR/tensorboard.")] = False,
) -> None:
    """Run every method on every seed. The same command resumes."""
    with _loading():
        from rich.console import Console

        from fedsim_des.analysis.console import print_summary
        from fedsim_des.study import running
    try:
        results = running.run(
            scenario,
            out,
            set=overrides or (),
            workers=workers,
            device=device,
            engine=engine,
            cluster=cluster,
            timing_only=timing_only,
            report=not no_report,
            tensorboard=tensorboard,
        )
    except (KeyboardInterrupt, OSError) as error:
        interrupted = isinstance(error, KeyboardInterrupt)
        print(f"{'Stopped' if interrupted else f'error: {error}'}. The same command carries on.", file=sys.stderr)
        raise typer.Exit(130 if interrupted else 1) from None
    print_summary(results, Console())
    print(f"Results: {results.folder}" + ("" if no_report else f"\nReport:  {results.folder / 'report.html'}"))
    crashed = results.runs[results.runs["status"] == "error"]
    if len(crashed):
        print(f"{len(crashed)} of the runs crashed. The first:\n{crashed['reason'].iloc[0]}", file=sys.stderr)
        raise typer.Exit(1)


@app.command()
def check(
    scenario: ScenarioName, overrides: Overrides = None, device: Device = "cpu", timing_only: TimingOnly = False
) -> None:
    """Validate a scenario and its data, and print it resolved."""
    with _loading():
        from fedsim_des.scenario.loading import load
        from fedsim_des.study.checking import overview
        from fedsim_des.study.planning.study import Study

    points = load(scenario, overrides or ())
    only_timing = points[0].scenario.problem is None and not points[0].self_contained
    study = Study.of(points, timing_only or only_timing, device)
    lines = overview(study) + ["Note: with no `problem`, it runs only with --timing-only"] * only_timing
    print(study.text() + "\n" + "\n".join(f"# {line}" for line in lines))


@app.command()
def profile(
    scenario: ScenarioName,
    overrides: Overrides = None,
    device: Device = "cpu",
    seconds: Annotated[float, typer.Option(metavar="S", help="About how long to time steps for.")] = 5.0,
) -> None:
    """Time real steps of the scenario's model here, and print the fleet keys for this machine."""
    with _loading():
        from fedsim_des.calibration import profiling

    _print_fitted(profiling.profile(scenario, set=overrides or (), device=device, seconds=seconds))


def _known(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


@app.command()
def calibrate(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="Job logs of the same clients, or a result folder.")
    ],
    latency: Annotated[str | None, _known("TIME", "One way, if known: 20ms, or '[20ms, 5ms]' for each client.")] = None,
    overhead: Annotated[str | None, _known("TIME", "A job's fixed time, if known; likewise.")] = None,
    payload: Annotated[str | None, _known("SIZE", "The size of a transfer, if the log does not say.")] = None,
    egress: Annotated[str | None, _known("RATE", "The server's link that downloads share, if known.")] = None,
    ingress: Annotated[str | None, _known("RATE", "The server's link that uploads share, if known.")] = None,
    transport: Annotated[str | None, _known("YAML", "As in a scenario, if known: '{congestion: bbr}'.")] = None,
    clients: Annotated[int | None, _known("N", "Repeat the logged clients up to this many.")] = None,
    decimal: Annotated[str | None, _known("MARK", "The log's decimal mark, where that is in doubt.")] = None,
) -> None:
    """Fit a fleet to a deployment's job log, and print it. Its error and limits go to standard error."""
    with _loading():
        from fedsim_des.calibration import calibrating
        from fedsim_des.scenario.document import read_value

    written = {"latency": latency, "overhead": overhead, "transport": transport}
    known = {key: read_value(text, f"--{key}") for key, text in written.items() if text is not None}
    _print_fitted(
        calibrating.calibrate(
            *logs, **known, payload=payload, egress=egress, ingress=ingress, clients=clients, decimal=decimal
        )
    )


def _print_fitted(fitted: "Fitted") -> None:
    print(fitted.yaml(), end="", flush=True)
    print(*fitted.notes, sep="\n", file=sys.stderr)


@app.command()
def report(folder: ResultFolder) -> None:
    """Write a result folder's report.html again."""
    from fedsim_des.analysis.report import write_report
    from fedsim_des.analysis.results import Results

    print(write_report(Results(folder)))


@app.command()
def export(
    folder: ResultFolder,
    out: Annotated[Path | None, typer.Option(help="Where the files go.", show_default="DIR/export")] = None,
) -> None:
    """Write the figures as PDF, the summary as CSV and LaTeX, and a Chrome trace."""
    from fedsim_des.analysis import export, results

    print(*export.export(results.Results(folder), out or folder / "export"), sep="\n")


@app.command()
def new(
    name: Annotated[str, typer.Argument(help="A packaged scenario to copy, or a name for a copy of quickstart.")] = (
        "quickstart"
    ),
) -> None:
    """Copy a commented scenario to NAME.yaml."""
    from fedsim_des.scenario.packaged import packaged

    path = Path(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    scenarios = packaged()
    source = scenarios.get(path.stem, scenarios["quickstart"])
    try:
        with path.open("xb") as file:
            file.write(source.read_bytes())
    except OSError as error:
        raise InputError(f"cannot create {path}: {error.strerror}") from None
    print(f"Wrote {path}, a copy of {source.stem}. Run it with: fedsim-des run {path}")


@app.command("list")
def list_() -> None:
    """List the packaged scenarios and the built-in components."""
    from fedsim_des.scenario.document import read_file
    from fedsim_des.scenario.packaged import packaged
    from fedsim_des.scenario.reference import families

    print("Scenarios")
    for name, path in packaged().items():
        print(f"  {name:<24}{read_file(path).get('description', '')}")
    print("\nComponents")
    for name, family in families().items():
        print(f"  {name:<24}{', '.join(family.names())}")


@app.command()
def schema() -> None:
    """Print the JSON Schema of a scenario file."""
    from fedsim_des.scenario.reference import json_schema

    print(json.dumps(json_schema(), indent=2))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="fedsim-des")
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
