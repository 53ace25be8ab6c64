"""The statistics that a user's sampler asks for."""

import pytest


@pytest.mark.parametrize(
    ("needs", "words"),
    [('("loss")', "with its comma"), ("None", "must be a tuple"), ('("loss", "gradnorm")', "Did you mean 'grad_norm'")],
)
def test_bad_needs_are_refused_at_load(command, tmp_path, needs, words):
    (tmp_path / "own.py").write_text(f"import fedsim_des as fd\nclass Own(fd.Sampler):\n    needs = {needs}\n")
    (tmp_path / "study.yaml").write_text("extends: quickstart\nmethods: {own: {sampler: own.py:Own}}\n")
    status, printed = command("check", "study.yaml")
    assert status == 2
    assert all(part in printed for part in ("study.yaml:2: ", "Own.needs", words))
