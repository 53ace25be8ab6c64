from fedsim_des.study.display import Status


def test_the_time_left_leaves_out_starting_up(monkeypatch):
    status = Status("study", 10, 0)
    lines = []
    for elapsed, done in ((30, 1), (34, 3)):
        monkeypatch.setattr(Status, "elapsed", elapsed)
        status.advance(done, 0)
        lines.append(status.headline())
    assert lines == ["study: 10% of 10 runs", "study: 30% of 10 runs, about 14 s left"]
