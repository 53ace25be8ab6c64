"""The contract suite: on every registered algorithm and sampler, and on methods that break it."""

from dataclasses import dataclass

import numpy as np
import pytest

import fedsim_des as fd
from fedsim_des.algorithms.shared.schedules import Schedule
from fedsim_des.testing import ContractError, check_algorithm, check_sampler

# 12 clients, 4 to a contact, a cohort of 3.
DECLARED = {
    "fedavg": {"contacts": {"random": 1}, "vectors": (3, 3)},
    "gd": {"contacts": {"arbitrary": 3}, "vectors": (12, 12)},
    "scaffnew": {"contacts": {"arbitrary": 3}, "vectors": (12, 12)},
    "scaffold": {"contacts": {"random": 1}, "vectors": (6, 3)},
    "feddyn": {"contacts": {"random": 1}, "vectors": (3, 3)},
    "icgm": {"smoothness": 5, "prox": 20, "contacts": {"delegate": 1, "random": 1}, "vectors": (2 + 6, 1 + 6)},
}
GIVEN = {"smoothness": 5, "prox": 20}
VARIANTS = [
    ("scaffold", {"option": 1, "charge": "paper", "contacts": {"random": 1, "arbitrary": 1}, "vectors": (6, 6)}),
    ("scaffold", {"sampler": "weighted", "deadline": "0.15s", "partial_work": True}),
    ("saber", {"variant": "partial", "contacts": {"random": 2}, "vectors": (2 + 6, 1 + 3)}),
    ("icgm", {"delegate": "fastest", "local_steps": "geometric", "start": "cheap"}),
    ("icgm", {"estimator": "rg_svrg", "delegate": [0, 7], "on_failure": "wait", **GIVEN}),
]
SAMPLER_OPTIONS = {"fixed": {"probabilities": list(range(1, 13))}}


def built_in(family):
    own = {kind: code for kind, code in family.kinds.items() if code.__module__.startswith("fedsim_des.")}
    return [kind for kind, code in own.items() if not getattr(code, "is_baseline", False)]


@pytest.mark.parametrize("kind", built_in(fd.Algorithm))
def test_every_algorithm(kind):
    check_algorithm(kind, **DECLARED.get(kind, {}))


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_variants(kind, options):
    check_algorithm(kind, **options)


@pytest.mark.parametrize("kind", built_in(fd.Sampler))
def test_every_sampler(kind):
    check_sampler(kind, **SAMPLER_OPTIONS.get(kind, {}))


@dataclass
class Remembering(fd.State):
    extra: object = None


class Flawed(fd.Algorithm):
    lr: Schedule = 0.1
    flaw: str = ""

    def reads_numbers(self):
        return False

    async def step(self, state, fed):
        chosen = fed.everyone() if self.flaw == "everyone" else fed.random(3)
        steps = 2 + (self.flaw == "reads" and bool(state.x.any()))
        replies = await fed.ask(chosen, fd.Descend(state.x, steps, self.lr.at(fed.round)))
        if not replies and self.flaw != "needs replies":
            return state
        x = sum(reply.x for reply in replies) / len(replies)
        if self.flaw == "unseeded":
            x = x + np.random.default_rng().normal(0, 1e-6, len(x))
        return Remembering(x * (0.99 if self.flaw == "shrinks" else 1), print if self.flaw == "unsavable" else None)


def test_an_instance_of_a_sound_method_passes():
    check_algorithm(Flawed(lr=0.05), contacts={"random": 1}, vectors=(3, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flaw": "everyone"}, "`contacts_everyone` returns False"),
        ({"flaw": "reads"}, "timing-only"),
        ({"flaw": "needs replies"}, "(?s)dropouts.*ZeroDivisionError"),
        ({"flaw": "unseeded"}, "The same seed"),
        ({"flaw": "shrinks"}, "the model moved"),
        ({"flaw": "unsavable"}, "a checkpoint cannot"),
        ({"contacts": {"random": 2}, "vectors": (3, 3)}, "contacts were {'random': 1}"),
    ],
)
def test_a_flaw_is_named(options, message):
    with pytest.raises(ContractError, match=message):
        check_algorithm(Flawed, **options)


class Overlapping(fd.Algorithm):
    def reads_numbers(self):
        return False

    async def step(self, state, fed):
        fed.send(fd.Selection([0]), fd.Loss(state.x))
        await fed.ask(fd.Selection([1]), fd.Loss(state.x))


def test_a_reply_that_waits_behind_another_contact_is_entered_when_time_runs_out(timeline):
    jobs = timeline({"compute": ["1s", "9s"]}, {"time": "5s"}, {"algorithm": Overlapping}, clients=2).jobs
    assert jobs["end"].tolist() == [1, 5]
