"""A private round's time on the host against a plain one's: `python -m benchmarks.privacy`, on a quiet machine."""

import time
from typing import Any

from fedsim_des.scenario.loading import load
from fedsim_des.scenario.methods import build_method
from fedsim_des.study.executing.driver import Driver
from fedsim_des.study.planning.setup import prepare

DIURNAL = {"availability": {"kind": "diurnal", "share": 0.3}}
POISSON = {"sampler": "poisson", "cohort": 20}
CASES: dict[str, tuple[dict[str, Any], dict[str, Any], Any]] = {
    "logistic, uniform": ({"cohort": 20}, {}, "logistic"),
    "logistic, poisson": (POISSON, {}, "logistic"),
    "logistic, poisson, diurnal": (POISSON, DIURNAL, "logistic"),
    "logistic, fedbuff": ({"algorithm": "fedbuff", "concurrency": 40, "buffer": 20}, {}, "logistic"),
    "mlp, poisson": (POISSON, {}, "mlp"),
}


def driver_for(method: dict[str, Any], fleet: dict[str, Any], model: Any, rounds: int) -> Driver:
    (point,) = load(
        {
            "clients": 500,
            "problem": {"data": {"kind": "synthetic", "samples": 25_000}, "model": model},
            "fleet": {"compute": {"kind": "exponential", "mean": "1min", "per": "job"}} | fleet,
            "methods": {"m": method | {"local_steps": 10, "lr": 0.01}},
            "stop": {"rounds": rounds},
            "evaluate": {"every": rounds},
        }
    )
    return Driver(prepare(point, False), build_method(point.methods["m"]), (0,))


def milliseconds_a_round(method: dict[str, Any], fleet: dict[str, Any], model: Any, rounds: int) -> float:
    driver, began = driver_for(method, fleet, model, rounds), time.process_time()
    while not driver.finished:
        driver.advance()
    return (time.process_time() - began) / rounds * 1e3


def main() -> None:
    print("| case | rounds | plain, ms | private, ms | ratio |\n|---|---|---|---|---|")
    for name, (method, fleet, model) in CASES.items():
        milliseconds_a_round(method | {"privacy": {"noise": 0.9}}, fleet, model, 5)  # Imports and compiling.
        for rounds in (300, 3000) if fleet else (300,):
            # A noise of its own for each, so that none finds the library's answers cached.
            options = method, method | {"privacy": {"clip": 0.1, "noise": 1 + 1 / rounds}}
            plain, private = (milliseconds_a_round(each, fleet, model, rounds) for each in options)
            print(f"| {name} | {rounds} | {plain:.2f} | {private:.2f} | {private / plain:.2f} |", flush=True)


if __name__ == "__main__":
    main()
