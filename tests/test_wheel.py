import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder


def test_the_wheel_runs_the_quickstart_outside_the_checkout(tmp_path):
    (wheel,) = WheelBuilder(str(Path(__file__).parents[1])).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = "import fedsim_des as fd; print(fd.__file__, fd.run('quickstart', set={'seeds': 2}, workers=1).folder)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed.startswith(str(tmp_path / "site"))
    assert "weighted" in (tmp_path / "runs" / "quickstart" / "report.html").read_text(encoding="utf-8")
