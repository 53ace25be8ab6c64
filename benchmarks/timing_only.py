"""The host's time for a timing-only job: `python -m benchmarks.timing_only`. It also runs on release 0.2.0."""

import tempfile
import time
from pathlib import Path

import fedsim_des as fd


def spread(median: str) -> dict:
    return {"kind": "lognormal", "median": median, "sigma": 0.5}


LINKS = {"compute": spread("1s"), "download": spread("20Mbit/s"), "upload": spread("5Mbit/s")}
BASE = {
    "clients": 1000,
    "payload": "250kB",
    "fleet": LINKS | {"latency": spread("30ms")},
    "methods": {"m": {"cohort": 100}},
    "stop": {"rounds": 200},
}
CASES = {
    "no latency": {"fleet": LINKS},
    "lone links": {},
    "lone links, FedBuff": {"methods": {"fedbuff": {"concurrency": 100, "buffer": 10}}, "stop": {"rounds": 1000}},
    "a server link with room to spare": {"server": {"ingress": "10Gbit/s", "egress": "10Gbit/s"}},
    "a crowded server link": {"server": {"ingress": "100Mbit/s", "egress": "200Mbit/s"}, "stop": {"rounds": 80}},
}


def microseconds(scenario: dict) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        results = fd.run(scenario, Path(folder, "out"), timing_only=True, workers=1, report=False, progress=False)
        return 1e6 * (time.process_time() - began) / len(results.jobs)


if __name__ == "__main__":
    for name, changes in CASES.items():
        print(f"{name}: {min(microseconds(BASE | changes) for _ in range(3)):.1f} µs a job")
