"""Run a Flower app as a real deployment (`measure`), or predict those runs from a calibration on one (`compare`)."""

import argparse
import os
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.testbed.setting import MEASUREMENTS, Measured, Setting, read

APP = Path(__file__).with_name("flower_app")
TABLE, LOG = "flower.jsonl", "flower-log.csv"
RATES = [6.0, 10.0, 16.0, 24.0]
BASE = Setting(
    "base",
    down=RATES,
    up=RATES,
    latency=[10, 40, 25, 5],
    overhead=[0.2, 0.4, 0.3, 0.5],
    step=[0.02, 0.03, 0.045, 0.06],
    payload=[1_000_000],
    steps=[10, 30],
    rounds=8,
)


def _at_rate(name: str, factor: float, rounds: int) -> Setting:
    rates = [factor * rate for rate in RATES]
    return replace(BASE, name=name, down=rates, up=rates, steps=[20], rounds=rounds)


SETTINGS = [
    BASE,
    replace(BASE, name="more steps", steps=[90], rounds=4),
    _at_rate("slower links", 0.4, 4),
    _at_rate("faster links", 3, 8),
]


def config(setting: Setting) -> dict[str, int]:
    steps = {"odd-steps": setting.steps[0], "even-steps": setting.steps[-1]}
    return {"nodes": setting.clients, "rounds": setting.rounds} | steps


def measure(tables: Path, settings: list[Setting] = SETTINGS) -> int:
    """Make the runs that the table lacks, one after another."""
    if sys.platform != "linux" or os.geteuid():
        sys.exit("measuring needs root on Linux, to make network namespaces; `compare` does not")
    from benchmarks.testbed import flower_hosts
    from benchmarks.testbed.network import compile_forwarder

    tables.mkdir(parents=True, exist_ok=True)
    done, missing = {run.setting.name for run in read(tables / TABLE)}, []
    with tempfile.TemporaryDirectory() as scratch:
        forwarder = compile_forwarder(Path(scratch))
        for setting in (setting for setting in settings if setting.name not in done):
            log = Path(scratch, f"{setting.name}.csv")
            process = flower_hosts.FORK.Process(
                target=flower_hosts.run, args=(setting, config(setting), forwarder, log)
            )
            process.start()
            process.join(20 + 2 * setting.rounds * setting.round_time())
            process.kill()
            process.join()
            run = None if process.exitcode else Measured.of(log.with_suffix(".json").read_text())
            print(f"{setting.name}: {f'{run.ends[-1]:.1f} s, {run.lateness}' if run else 'failed'}", flush=True)
            if run is None or run.disturbed:
                missing.append(setting.name)
                continue
            if setting.name == BASE.name:
                shutil.copy(log, tables / LOG)
            with (tables / TABLE).open("a") as table:
                table.write(run.line())
    if missing:
        print(f"Failed or disturbed, so run this again: {', '.join(missing)}")
    return bool(missing)


def predictions(tables: Path = MEASUREMENTS) -> dict[str, tuple[float, float]]:
    """Each run's measured and predicted seconds.

    `calibrate` gets the log of `base`, the latencies and the transport. For another run, the fitted links are scaled
    as the real ones were.
    """
    import fedsim_des as fd
    from benchmarks.testbed.scenarios import simulate
    from fedsim_des.core.units import parse_quantity

    runs = {run.setting.name: run for run in read(tables / TABLE)}
    base = runs[BASE.name].setting
    transport = {"congestion": base.congestion, "tls": False}
    keys = fd.calibrate(tables / LOG, latency=[f"{ms}ms" for ms in base.latency], transport=transport).keys
    found = {}
    for name, run in runs.items():
        factor = run.setting.down[0] / base.down[0]

        def scaled(link, factor=factor):
            if isinstance(link, dict):  # A rate with jitter.
                return {key: scaled(value) if key in ("median", "mean") else value for key, value in link.items()}
            return f"{factor * parse_quantity(link, 'B/s')}B/s"

        fleet = [group | {link: scaled(group[link]) for link in ("download", "upload")} for group in keys["fleet"]]
        method = {"algorithm": "flower", "app": APP, "config": config(run.setting)}
        times = simulate(keys | {"fleet": fleet, "methods": {"app": method}})["runs"]["time"]
        found[name] = run.ends[-1], float(times.mean())
    return found


def compare(tables: Path) -> int:
    if not (tables / LOG).exists():
        sys.exit(f"{tables} has no run to calibrate on: `measure` makes it")
    print(f"{'run':<14}{'measured':>10}{'predicted':>11}{'error':>8}")
    for name, (measured, predicted) in predictions(tables).items():
        print(f"{name:<14}{measured:>8.2f} s{predicted:>9.2f} s{predicted / measured - 1:>+8.1%}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.testbed.flower", description=__doc__)
    parser.add_argument("command", choices=["measure", "compare"])
    parser.add_argument("--tables", type=Path, default=MEASUREMENTS, metavar="DIR", help="holds the measurements")
    options = parser.parse_args()
    return (measure if options.command == "measure" else compare)(options.tables)


if __name__ == "__main__":
    sys.exit(main())
