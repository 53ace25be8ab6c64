import re
import runpy
from pathlib import Path

import pandas as pd

import fedsim_des as fd

ROOT = Path(__file__).parents[2]


def test_the_tour_runs(folder, toy, monkeypatch, capsys):
    results = folder(toy(["a", "b"], 3))
    monkeypatch.setattr("sys.argv", ["tour.py", str(results.folder)])
    runpy.run_path(str(ROOT / "analysis" / "tour.py"), run_name="__main__")
    assert re.search(r"Speed-up over a\n.*\n0 +a +1 +1 +1 +0 +3 +0\n", capsys.readouterr().out)
    assert (results.folder / "tour.png").is_file()


def test_the_analyses_agree_with_real_runs(tmp_path):
    """Asynchronous contacts overlap rounds, dropouts cut jobs short, and the swept key is also a column's name."""
    scenario = {
        "clients": 6,
        "seeds": 2,
        "problem": {"data": "digits", "partition": "iid", "model": "logistic"},
        "fleet": {"compute": {"kind": "exponential", "mean": "1s"}, "dropout": {"probability": 0.2}},
        "defaults": {"lr": 0.5, "local_steps": 2},
        "methods": {
            "full": {"algorithm": "fedavg", "sampler": "full"},
            "buffered": {"algorithm": "fedbuff", "concurrency": 3, "buffer": 2},
        },
        "stop": {"time": "20s"},
        "target": {"train_loss": 2},
        "sweep": {"clients": [6, 9]},
    }
    cheap, dear = (
        fd.run({**scenario, "costs": {**prices, "capacity": 3}}, out=tmp_path / name, workers=1, report=False)
        for name, prices in {"cheap": {}, "dear": {"arbitrary": 7, "random": 2}}.items()
    )
    repriced, summary = cheap.reprice(arbitrary=7, random=2), dear.summary()
    for table in ("runs", "metrics", "contacts"):
        pd.testing.assert_frame_equal(getattr(repriced, table), getattr(dear, table))
    pd.testing.assert_frame_equal(dear.summary({"train_loss": 2}), summary)
    assert (summary["missed"] < summary["seeds"]).any()
    assert (summary["cost_arbitrary"] + summary["cost_random"]).tolist() == summary["cost"].tolist()
    assert dear.activity.participation()["jobs"].sum() == len(dear.jobs)
