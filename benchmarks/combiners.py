"""Times each combiner at cohorts of 10, 100 and 1,000, as a Markdown table: `python -m benchmarks.combiners`."""

import argparse
import timeit
import tracemalloc
from functools import partial

import numpy as np

from fedsim_des.federation.combiners import Combiner

COHORTS = (10, 100, 1000)


def measure(combiner: Combiner, vectors: np.ndarray) -> str:
    """The best of three times, and the peak of memory beside the replies, as a multiple of theirs."""
    weights = np.random.default_rng(0).dirichlet(np.full(len(vectors), 5)).tolist()
    call = partial(combiner.total, vectors, weights, {})
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{1e3 * min(timeit.repeat(call, number=1, repeat=3)):,.1f} ms, {peak / vectors.nbytes:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, default=61_706, help="by default, LeNet-5's")
    vectors = np.random.default_rng(0).standard_normal((max(COHORTS), parser.parse_args().parameters), np.float32)
    print("| combiner |", " | ".join(f"{cohort:,} replies" for cohort in COHORTS), "|\n|---|---|---|---|")
    for kind, combiner in Combiner.kinds.items():
        print(f"| `{kind}` |", " | ".join(measure(combiner(), vectors[:cohort]) for cohort in COHORTS), "|")


if __name__ == "__main__":
    main()
