"""What a result may depend on: its task, and nothing else."""

import os
import random
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend, Gradient
from fedsim_des.engine.blockwise.blocks import blocks
from fedsim_des.engine.draws import minibatches
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.objective import Objective


def normalised(dropout):
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.Dropout(dropout), nn.Flatten(), nn.Linear(5408, 3)
    layers[0].bias.requires_grad_(False).data += random.random()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("model", ["lenet5", {"kind": normalised, "dropout": 0}, {"kind": normalised, "dropout": 0.5}])
def test_threads_and_global_state_change_nothing_and_are_restored(kit, model):
    instance, outcomes = kit.make_instance((1, 28, 28), sizes=[30] * 6, dtype="float32"), []
    before = torch.get_num_threads()
    for threads in (1, 2, 3):
        torch.manual_seed(threads)
        random.seed(threads)
        torch.set_num_threads(threads)
        with threadpool_limits(threads, "blas"), torch.no_grad():
            states = torch.get_rng_state(), random.getstate(), threadpool_info()
            engine = Engine(Objective(model=model), instance, threads=threads)
            vector, buffers = engine.initial(4)
            results = engine.run([Task(instance, 4, c, 0, Descend(vector, 2, 0.05, 24), buffers) for c in range(6)])
            scores = engine.evaluate([(instance, results[0].x, results[0].buffers)], ["train_loss", "grad_norm"])
            assert torch.equal(states[0], torch.get_rng_state())
            assert (threads, *states[1:]) == (
                torch.get_num_threads(),
                random.getstate(),
                threadpool_info()[: len(states[2])],
            )
        outcomes.append(([result.x.tobytes() for result in results], scores))
    torch.set_num_threads(before)
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert not np.array_equal(vector, engine.initial(5)[0])


def test_a_heavy_cohort_is_two_equal_blocks(kit):
    instance = kit.make_instance((1, 28, 28), sizes=[30] * 10, dtype="float32")
    engine = Engine(Objective(model="lenet5"), instance)
    tasks = [Task(instance, 0, client, 0, Descend(None, 50, 0.1, 24)) for client in range(10)]
    assert [len(block.members) for block in blocks(*engine.backends.values(), tasks)] == [5, 5]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("model", "shape"), [("logistic", (5,)), ("mlp", (100,)), ("lenet5", (1, 12, 12))])
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e30])
def test_a_diverged_lane_disturbs_no_other(kit, model, shape, poison):
    instance = kit.make_instance(shape, sizes=(9, 8, 7), dtype="float32")
    engine = Engine(Objective(model=model), instance)
    vector, _ = engine.initial(0)

    def outcome(middle):
        starts = [vector, middle, vector]
        results = engine.run([Task(instance, 0, c, 0, Descend(start, 9, 0.1, 4)) for c, start in enumerate(starts)])
        scores = engine.evaluate([(instance, start, None) for start in starts], ["objective", "test_accuracy"])
        return [result.x.tobytes() for result in results[::2]], scores[::2]

    assert outcome(vector) == outcome(np.full_like(vector, poison))


def test_minibatches_are_uniform_and_keyed_by_the_job(kit):
    instance = kit.make_instance(sizes=(23, 23))

    def draw(seed, client, number, steps=400):
        return np.array(minibatches(Task(instance, seed, client, number, Descend(None, steps, 0.1, 7))))

    rows, counts = np.unique(draw(0, 0, 0), return_counts=True)
    assert set(rows) == set(instance.rows_of(0))
    assert chisquare(counts).pvalue > 1e-3
    np.testing.assert_array_equal(draw(0, 0, 0, steps=3), draw(0, 0, 0)[:3])
    position = np.argsort(np.append(instance.train.rows, [*instance.test.rows, *instance.validation.rows]))
    for other in [(1, 0, 0), (0, 1, 0), (0, 0, 1)]:
        assert np.mean(position[draw(*other)] % 23 == position[draw(0, 0, 0)]) < 2 / 23


def test_an_epoch_reads_each_row_once_and_is_charged_so(kit):
    instance, work = kit.make_instance(sizes=(10,)), Descend(None, 7, 0.1, 4, epochs=True)
    batches = minibatches(Task(instance, 0, 0, 0, work))
    assert [len(rows) for rows in batches] == [4, 4, 2, 4, 4, 2, 4]
    assert work.passes(10) == (7, 24)
    first, second = np.concatenate(batches[:3]).tolist(), np.concatenate(batches[3:6]).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == sorted(instance.rows_of(0))


def test_long_descents_match_across_phases(kit):
    instance, objective = kit.make_instance(), Objective(dtype="float64")
    wanted = frozenset({"squared_loss"})
    works = [Descend(np.zeros(18), steps, 0.05, 4, epochs, statistics=wanted) for steps, epochs in [(150, 1), (70, 0)]]
    tasks = [Task(instance, 0, 0, 0, work) for work in works]
    for task, found in zip(tasks, Engine(objective, instance).run(tasks), strict=True):
        kit.assert_same(found, kit.plain_result(objective, task))


def test_a_large_cohort_needs_little_more_memory_than_its_replies(kit):
    instance = kit.make_instance((60,), 10, sizes=[30] * 100, dtype="float32")
    engine = Engine(Objective(), instance)
    vector, _ = engine.initial(0)
    tasks = [Task(instance, 0, job % 100, job, Descend(vector, 5, 0.1, 24)) for job in range(10_000)]
    tracemalloc.start()
    results = engine.run(tasks)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(results) * vector.nbytes + 12e6


@pytest.mark.parametrize("device", ["abacus", "mps", "xpu:0", "meta"])
def test_an_unsupported_device_is_refused_by_name(kit, device):
    with pytest.raises(InputError, match=f"cannot use the device '{device}': only cpu, cuda"):
        Engine(Objective(), kit.make_instance(), device)


def test_torchs_own_mkl_is_held_to_one_thread_and_let_go():
    """Torch is first imported under the limit, where OpenMP's count is already 1 and MKL's is not."""
    code = """
import re, threading
from threadpoolctl import threadpool_limits
from fedsim_des.core.threads import one_thread

def counts():
    return set(re.findall(r"(?:omp|mkl)_get_max_threads\\(\\) : (\\d+)", torch.__config__.parallel_info()))

def limited():
    with threadpool_limits(1), one_thread():
        print(counts())

with one_thread():
    import torch
    with one_thread():
        print(counts())
print(counts())
thread = threading.Thread(target=limited)
thread.start()
thread.join()
"""
    threads = {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2", "MKL_DYNAMIC": "false"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | threads, text=True)
    assert printed.split() == ["{'1'}", "{'2'}", "{'1'}"]


def test_nothing_to_do(kit):
    instance = kit.make_instance()
    engine = Engine(Objective(dtype="float64"), instance)
    assert engine.run([]) == engine.evaluate([], ["train_loss"]) == []
    assert engine.run([Task(instance, 0, 0, 0, Gradient(()))])[0].gradients == ()


def test_logistic_regression_never_imports_torch():
    code = """
import sys, numpy as np
from fedsim_des.engine.engine import *
from fedsim_des.problems.instance import Split
train = Split(np.eye(2, dtype="f"), np.arange(2), np.arange(2))
instance = Instance(train, np.array([0, 2]), np.ones(1), "classification", 2)
engine = Engine(Objective(), instance)
(result,) = engine.run([Task(instance, 0, 0, 0, Descend(engine.initial(0)[0], 1, 1.0))])
print(engine.state_dict(result.x, None)["weight"].tolist(), "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == "[[0.25, -0.25], [-0.25, 0.25]] False\n"
