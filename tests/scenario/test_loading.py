import json

import jsonschema
import pytest
from ruamel.yaml import YAML

import fedsim_des as fd
from fedsim_des.core.options import plain
from fedsim_des.scenario.loading import load
from fedsim_des.scenario.packaged import packaged
from fedsim_des.scenario.reference import json_schema
from fedsim_des.study.planning.study import Study


def methods(source, overrides=()):
    return {search.name: search.candidates[0][1] for search in Study.of(load(source, overrides)).searches}


def test_extends_merges_and_paths_follow_the_file_that_names_them(tmp_path):
    (tmp_path / "dé jà").mkdir()
    (tmp_path / "dé jà" / "rows.txt").write_text("1 1:1\n2 2:1\n")
    (tmp_path / "dé jà" / "base.yaml").write_text(
        "problem: {data: {kind: libsvm, path: rows.txt}, l2: 1e-3}\n"
        "fleet: {compute: {kind: lognormal, median: 1s, sigma: 1}}\n"
        "methods: {a: {sampler: uniform, cohort: 1}, b: fedavg}\ntarget: {train_loss: 1}\n"
    )
    (tmp_path / "child.yaml").write_text(
        "extends: dé jà/base.yaml\nfleet: {compute: {kind: exponential, mean: 2min}}\n"
        "methods: {a: {sampler: {replacement: true}}, b: null}\ntarget: {objective: 2}\n"
    )
    (point,) = load(tmp_path / "child.yaml")
    assert point.scenario.name == "child"
    assert point.scenario.problem.l2 == 0.001
    assert point.scenario.problem.data.files() == [tmp_path / "dé jà" / "rows.txt"]
    assert point.scenario.fleet[0].compute.mean == 120
    assert point.scenario.target.metric == "objective"
    assert point.methods == {
        "a": {"algorithm": "fedavg", "cohort": 1, "sampler": {"kind": "uniform", "replacement": True}}
    }


def test_a_default_goes_only_where_it_applies():
    extra = {"methods.buffered": {"algorithm": "fedbuff"}, "defaults.concurrency": 7, "methods.full.local_epochs": 2}
    found = methods("quickstart", extra)
    assert (found["uniform"].cohort, found["full"].cohort, found["buffered"].concurrency) == (10, None, 7)
    assert (found["uniform"].local_steps, found["full"].local_steps) == (10, None)


def test_set_reaches_into_inherited_components_and_named_groups():
    sets = ["defaults.lr={kind: inverse, initial: 1, decay: 3}", "methods.full.lr.initial=8", "fleet.slow.latency=2min"]
    found = methods("quickstart", sets)
    assert (found["full"].lr.at(1), found["uniform"].lr.at(1)) == (2, 0.25)
    assert load("quickstart", sets)[0].scenario.fleet[1].latency == 120


def test_a_file_as_windows_saves_it(tmp_path):
    clean = packaged()["quickstart"]
    (tmp_path / clean.name).write_bytes(b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n"))
    assert plain(load(tmp_path / clean.name)[0].scenario) == plain(load(clean)[0].scenario)


@pytest.mark.parametrize("overrides", [{}, {"sweep": {"defaults.lr": [0.1, 1]}}, {"methods.full.tune": {"lr": [1, 2]}}])
def test_the_resolved_scenario_is_the_same_study(tmp_path, overrides):
    first = Study.of(load("quickstart", overrides | {"target": {"train_loss": 1}}))
    (tmp_path / "again.yaml").write_text(first.text())
    again = Study.of(load(tmp_path / "again.yaml"))
    assert [search.candidates for search in again.searches] == [search.candidates for search in first.searches]
    assert again.text() == first.text()


def test_a_scenario_object_runs_and_takes_overrides(simulate):
    scenario = fd.Scenario(clients=3, fleet={"compute": "2s"}, methods={"m": "fedavg"}, stop={"rounds": 2})
    assert simulate(scenario, timing_only=True, set={"stop.rounds": 5}).runs["time"].item() == 10


def test_the_json_schema_accepts_every_packaged_scenario_and_catches_a_typo():
    validator = jsonschema.Draft202012Validator(json.loads(json.dumps(json_schema())))
    for path in packaged().values():
        validator.validate(YAML(typ="safe").load(path))
    assert not validator.is_valid({"methods": {"m": {"sampler": "unifrom"}}})


def test_new_copies_a_scenario_and_never_overwrites(command, tmp_path):
    assert command("new", "mine")[0] == 0
    assert "30 runs" in command("check", "mine.yaml")[1]
    (tmp_path / "mine.yaml").write_text("edited")
    assert command("new", "mine")[0] == 2
    assert (tmp_path / "mine.yaml").read_text() == "edited"


def test_list_names_scenarios_and_components(command):
    status, printed = command("list")
    assert status == 0
    assert all(name in printed for name in (*packaged(), "fedbuff", "lenet5"))


def test_a_method_named_after_an_algorithm_is_that_algorithm():
    named = {"methods.scaffold": {}}
    assert methods("quickstart", named | {"defaults.algorithm": None})["scaffold"].kind == "scaffold"
    with pytest.raises(fd.InputError, match="named after"):
        methods("quickstart", named | {"defaults.algorithm": "fedavg"})
