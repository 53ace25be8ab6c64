"""Run benchmark suites, and print their tables as Markdown."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import accelerators, coverage, earlier, peers, real, studies, targets
from benchmarks.harness import CORES, ROOT, Bench

SUITES: dict[str, Callable[[Bench], None]] = {
    "peers": peers.run,
    "targets": targets.run,
    "studies": studies.run,
    "real": real.run,
    "coverage": coverage.run,
    "accelerators": accelerators.run,
    "earlier": earlier.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}; by default all")
    parser.add_argument("--only", action="append", default=[], metavar="NAME", help="names that hold this; repeatable")
    parser.add_argument("--data", type=Path, default=ROOT / "data", metavar="DIR", help="holds the real data sets")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to see that it runs")
    parser.add_argument("--earlier", type=lambda path: Path(path).absolute(), metavar="DIR", help="an earlier checkout")
    for peer in ("pfl", "fedjax"):
        default = ROOT / f".venv-{peer}" / "bin" / "python"
        parser.add_argument(f"--{peer}-python", type=Path, default=default, metavar="PATH", help="from `make peers`")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"there is no suite '{min(unknown)}': choose from {', '.join(SUITES)}")
    pythons = {"pfl": options.pfl_python.absolute(), "fedjax": options.fedjax_python.absolute()}
    with tempfile.TemporaryDirectory(prefix="fedsim-benchmarks-") as scratch:
        bench = Bench(Path(scratch), options.data.absolute(), pythons, options.quick, options.only, options.earlier)
        machine = bench.once("measure:machine")["text"]
        print(f"{machine}; {len(CORES)} cores." + " Quick sizes: these figures only show that it runs." * bench.quick)
        for name in options.suites or SUITES:
            print(f"\n## {name}")
            began = time.perf_counter()
            SUITES[name](bench)
            print(f"\nThis suite took {time.perf_counter() - began:.0f} s.")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
