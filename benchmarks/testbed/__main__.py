"""Measure real federated runs over shaped links, or compare the simulator with the stored measurements."""

import argparse
import os
import sys
import time
from pathlib import Path

import psutil

from benchmarks.harness import ROOT
from benchmarks.testbed.setting import MEASUREMENTS, read

NAMED = ("fit", "held-out", "cells", "cells-held-out", "calibration", "prototype")


def set_name(text: str) -> str:
    if text not in NAMED and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"a set is one of {', '.join(NAMED)}, or the seed of a new random one")
    return text


def measure(options: argparse.Namespace) -> int:
    if sys.platform != "linux" or os.geteuid():
        sys.exit("measuring needs root on Linux, to make network namespaces; `compare` does not")
    from benchmarks.testbed import schedule, sets

    runs = []
    for name in dict.fromkeys(options.sets):
        table = options.tables / f"{name}.jsonl"
        done = {run.setting.name for run in read(table)}
        runs += [schedule.Run(*run, table) for run in sets.missing(name, done, options.count, options.data)]
    print(f"{len(runs)} runs to make: about {sum(run.seconds for run in runs):.0f} s, if one after another", flush=True)
    left = 60 * options.minutes - (time.time() - psutil.Process().create_time())
    missing = schedule.measure(runs, options.scratch, options.cores, time.monotonic() + left)
    if missing:
        print(f"Not measured, so run this again: {', '.join(run.setting.name for run in missing)}")
    return bool(missing)


def compare(options: argparse.Namespace) -> int:
    from benchmarks.testbed.compare import report

    if options.picture and sum(name not in ("calibration", "prototype") for name in options.sets) != 1:
        sys.exit("--picture draws one random set, so name one, such as held-out")
    for name in options.sets:
        report(options.tables / f"{name}.jsonl", tuple(options.clocks), options.each, options.picture)
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.testbed", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    measuring = commands.add_parser("measure", help="make the runs that the tables lack")
    comparing = commands.add_parser("compare", help="print the simulator's errors")
    for command, action, number in ((measuring, measure, "+"), (comparing, compare, "*")):
        command.set_defaults(action=action)
        names = f"{', '.join(NAMED)}, or a seed"
        command.add_argument("sets", nargs=number, type=set_name, default=NAMED, metavar="SET", help=names)
        command.add_argument("--tables", type=Path, default=MEASUREMENTS, metavar="DIR", help="holds the measurements")
    add = measuring.add_argument
    add("--scratch", type=Path, default=ROOT / "runs" / "testbed", metavar="DIR", help="for job logs and TCP states")
    add("--data", type=Path, default=ROOT / "data", metavar="DIR", help="holds mnist/, for the prototype")
    add("--count", type=int, default=60, help="settings in a set that is given by its seed")
    add("--cores", type=float, default=0.75 * psutil.cpu_count(), help="how many it may use")
    add("--minutes", type=float, default=15, help="when it stops, whatever is left")
    clocks = ["tcp", "ideal", "simgrid"]
    comparing.add_argument("--clocks", nargs="+", choices=clocks, default=clocks)
    comparing.add_argument("--each", action="store_true", help="list every setting, not only the five worst")
    comparing.add_argument("--picture", type=Path, metavar="PNG", help="draw predicted against measured")
    options = parser.parse_args()
    return options.action(options)


if __name__ == "__main__":
    sys.exit(main())
