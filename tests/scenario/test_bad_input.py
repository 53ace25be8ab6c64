"""Bad scenarios exit with status 2, naming the file, the line and the cause, before anything is written."""

import pytest

GOOD = """\
clients: 4
problem:
  data: digits
fleet:
  compute: 1s
  upload: 5Mbit/s
defaults:
  lr: 0.1
methods:
  mine:
    sampler: uniform
    cohort: 2
stop: {rounds: 2}
"""
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("clients", "client", 1, "Did you mean 'clients'"),
        ("compute", "compte", 5, "Did you mean 'compute'"),
        ("cohort: 2", "cohort: 2\n    cohort: 3", 13, "'cohort' is repeated"),
        ("sampler: uniform", "sampler: unifrom", 11, "Did you mean 'uniform'"),
        ("sampler: uniform", "sampler: time_aware", 11, "belongs in a method's `algorithm`"),
        ("sampler: uniform", "algorithm: adaptive", 11, "belongs in a method's `sampler`"),
        ("sampler: uniform", "algorithm: FedProx", 11, "{algorithm: fedavg, prox: 0.01}"),
        ("sampler: uniform", "algorithm: fedavgm", 11, "server_optimizer: momentum"),
        ("sampler: uniform", "sampler: {kind: uniform, probabilities: [1]}", 11, "option of sampler uniform"),
        ("cohort: 2", "cohort: 2\n    buffer: 3", 13, "option of algorithm fedavg: 'buffer'"),
        ("lr: 0.1", "learning_rate: 0.1", 8, "no method takes this"),
        ("lr: 0.1", "lr: -1", 8, "greater than or equal to 0 (found: -1)"),
        ("lr: 0.1", "lr: 0,1", 8, "found: 0,1"),
        ("lr: 0.1", "batch_size: all", 8, "'full'"),
        ("1s", "1MB", 5, "the unit 'MB' does not fit"),
        ("1s", "-1s", 5, "not negative"),
        ("1s", ".nan", 5, "finite"),
        ("1s", "[1s, 2s]", 5, "4"),
        ("cohort: 2", "cohort: 5", 12, "the fleet has 4"),
        ("cohort: 2", "cohort: true", 12, "true or false"),
        ("cohort: 2", "cohort: 2\n    quorum: 3", 13, "never be met"),
        ("    cohort: 2\n", "", 10, "needs a `cohort`"),
        ("digits", "{kind: npz, path: absent.npz}", 3, "absent.npz"),
        ("{rounds: 2}", "{}", 13, "no stop rule"),
        ("{rounds: 2}", "{energy: 5J}", 13, "`power`"),
        ("stop", "target: {test_acuracy: 0.9}\nstop", 13, "Did you mean 'test_accuracy'"),
        ("stop", "target: {test_accuracy: 90}\nstop", 13, "fraction"),
        ("stop", "costs: {capacity: 1}\nstop", 12, "capacity is 1"),
        ("uniform\n    cohort: 2\nstop: {rounds: 2}", "full\nstop: {cost: 9}", 10, "costs.capacity"),
        ("stop", "sweep: {methods.mine.cohort: [1, 2, 9]}\nstop", 13, "the fleet has 4"),
        ("{rounds: 2}", "{rounds: '1e12'}", 13, "a whole number without quotes (found: 1e12)"),
        ("{rounds: 2}", "{rounds: many}", 13, "a whole number (found: many)"),
        ("stop", "seeds: '10'\nstop", 13, "a count of seeds"),
        ("stop", "evaluate: {every: {round: 5}}\nstop", 13, "Did you mean 'rounds'"),
        ("stop", "seeds: [1, 1]\nstop", 13, "repeated"),
        ("stop", "extends: study.yaml\nstop", 13, "circle"),
        ("  upload", "\tupload", 6, "indent with spaces"),
        ("digits", "!!python/object/apply:os.getcwd []", 3, "not allowed"),
        pytest.param("clients: 4\n", BOMB, 1, "aliases expand", id="alias bomb"),
        pytest.param("4", "[" * 5000, 1, "nested", id="deep nesting"),
        ("4", "&self [*self]", 1, "alias holds itself"),
    ],
)
def test_the_message_names_file_line_and_cause(command, tmp_path, old, new, line, words):
    (tmp_path / "study.yaml").write_text(GOOD.replace(old, new, 1))
    status, printed = command("run", "study.yaml")
    assert status == 2
    assert f"study.yaml:{line}: " in printed
    assert words in printed
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "quickstrat"], "Did you mean 'quickstart'"),
        (["run", "missing.yaml"], "no such scenario file"),
        (["check", "quickstart", "--set", "stop.round=3"], "--set stop.round: stop.round: unknown key"),
        (["check", "quickstart", "--set", "methods.unifrom.lr=3"], "Did you mean 'uniform'"),
        (["check", "quickstart", "--set", "seeds"], "KEY=VALUE"),
        (["run", "quickstart", "--workers", "0"], "at least 1"),
        (["run", "quickstart", "--device", "abacus"], "abacus"),
        (["check", "quickstart", "--set", "problem.model={kind: mlp, hidden: [200000, 200000]}"], "GiB"),
        (["report", "."], "result"),
    ],
)
def test_bad_arguments(command, arguments, words):
    status, printed = command(*arguments)
    assert status == 2
    assert words in printed


def test_an_error_in_an_extended_file_names_that_file(command, tmp_path):
    (tmp_path / "base.yaml").write_text(GOOD.replace("1s", "1kg"))
    (tmp_path / "study.yaml").write_text("extends: base.yaml\nfleet: {latency: 1s}\n")
    assert "base.yaml:5: fleet.compute" in command("check", "study.yaml")[1]


def test_a_file_named_without_its_suffix_is_suggested(command, tmp_path):
    (tmp_path / "base.yaml").write_text(GOOD)
    assert command("run", "base") == (2, "error: no such scenario file: base. Did you mean 'base.yaml'?\n")
