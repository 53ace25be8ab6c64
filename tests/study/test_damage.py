"""A file of the results that is cut short or gone is named by readers, and made again by `run`."""

import shutil

import pytest

import fedsim_des as fd
from fedsim_des.study.storing.folder import FolderWriter
from tests.study.support import ROUGH, assert_same_results

STUDY = ROUGH | {
    "seeds": 2,
    "methods": {"m": {"cohort": 4, "sampler": "statistical", "tune": {"lr": [0.1, 1]}}},
    "tune": {"seeds": 1},
    "stop": {"rounds": 3},
}
READERS = {
    **{f"{name}/*": lambda results, name=name: results.table(name) for name in ("runs", "jobs", "clients", "tuning")},
    "sampling/*": lambda results: results.table("sampling"),
    "metrics/*": lambda results: results.summary(),
    "models/*": lambda results: [results.model("m", seed) for seed in (0, 1)],
    "instances/*.rows.*": lambda results: [results.rows(seed) for seed in (0, 1)],
    "instances/*.scaler.*": lambda results: results.scaler(0),
    "manifest.json": lambda results: None,
}


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return fd.run(STUDY, tmp_path_factory.mktemp("whole"), workers=1, report=False).folder


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.mark.parametrize("harm", [cut, lambda path: path.unlink()], ids=["cut", "gone"])
@pytest.mark.parametrize("pattern", READERS)
def test_a_harmed_file_is_named_and_then_made_again(whole, copy, simulate, pattern, harm):
    harm(path := min(copy.glob(pattern)))
    if pattern == "runs/*" and harm is not cut:
        assert "Only 1 of 2 runs" in fd.load(copy).unfinished
    else:
        with pytest.raises(fd.InputError, match=path.name):
            READERS[pattern](fd.load(copy))
    simulate(STUDY, out=copy)
    assert contents(copy) == contents(whole)


def test_only_the_harmed_runs_are_made_again_and_the_rest_stays_readable(copy, simulate):
    harmed, other = sorted(copy.glob("jobs/*"))
    stamp = other.stat().st_mtime_ns
    cut(harmed)
    assert len(fd.load(copy).metrics)
    simulate(STUDY, out=copy)
    assert other.stat().st_mtime_ns == stamp


def test_a_changed_byte_is_named_by_the_commands(copy, command):
    data = bytearray((path := min(copy.glob("jobs/*"))).read_bytes())
    data[len(data) // 8 : len(data) // 4] = bytes(len(data) // 4 - len(data) // 8)
    path.write_bytes(data)
    status, printed = command("export", copy)
    assert (status, f"damaged: {path}" in printed) == (2, True)


def test_without_either_manifest_nothing_is_touched(copy, simulate):
    for path in copy.glob("manifest*"):
        cut(path)
    before = contents(copy)
    with pytest.raises(fd.InputError, match=r"manifest\.json is damaged"):
        simulate(STUDY, out=copy)
    assert contents(copy) == before


@pytest.mark.parametrize("pattern", ["checkpoints/*", "jobs/*"])
def test_a_harmed_file_of_an_unfinished_run(simulate, monkeypatch, tmp_path, pattern):
    monkeypatch.setattr("fedsim_des.study.executing.time_slice.MOST_ROWS", 0)
    scenario, commit = ROUGH | {"seeds": 1, "stop": {"rounds": 3}}, FolderWriter.commit

    def interrupted(self, state, done):
        commit(self, state, done)
        if state.parts == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(FolderWriter, "commit", interrupted)
        with pytest.raises(KeyboardInterrupt):
            simulate(scenario, out=tmp_path / "out")
    cut(max((tmp_path / "out").glob(pattern)))
    assert_same_results(simulate(scenario, out=tmp_path / "out").folder, simulate(scenario).folder)


def test_a_harmed_part_at_a_point_whose_value_changes_type(simulate):
    scenario = ROUGH | {"seeds": 1, "methods": {"m": {"cohort": 4}}, "stop": {"rounds": 2}}
    path = simulate(scenario | {"sweep": {"defaults.lr": [1, 2]}}).folder
    cut(min(path.glob("jobs/*")))
    scenario |= {"sweep": {"defaults.lr": [1, 2, 0.5]}}
    grown = simulate(scenario, out=path)
    assert_same_results(grown.folder, simulate(scenario).folder)
    assert (grown.rows(0)["split"] == "train").sum() == 600
