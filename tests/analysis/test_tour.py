import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_tour_runs(folder, toy, monkeypatch, capsys):
    results = folder(toy(["a", "b"], 3))
    monkeypatch.setattr("sys.argv", ["tour.py", str(results.folder)])
    runpy.run_path(str(ROOT / "analysis" / "tour.py"), run_name="__main__")
    assert re.search(r"Speed-up over a\n.*\n0 +a +1 +1 +1 +0 +3\n", capsys.readouterr().out)
    assert (results.folder / "tour.png").is_file()
