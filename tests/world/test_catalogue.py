"""Devices: their arithmetic, their errors against published measurements, and `profile`."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pydantic import ValidationError

import fedsim_des as fd
from fedsim_des.core.operations import Counts, Operations, Pass
from fedsim_des.core.options import plain
from fedsim_des.world.catalogue import Device, catalogue

ROOT = Path(__file__).parents[2]
RATES = {"matmul": "4GFLOP/s", "convolution": "2GFLOP/s", "depthwise": "1GFLOP/s", "elementwise": "500MFLOP/s"}
OPERATIONS = Operations(
    Pass(Counts(elementwise=1e6, calls=10), Counts(4e6, 4e6, 4e6, 4e6)), Pass(Counts(calls=3), Counts(matmul=2e6))
)


@pytest.fixture(scope="module")
def script():
    script = SimpleNamespace(**runpy.run_path(str(ROOT / "analysis" / "device_catalogue.py")))
    if not script.DATA.is_dir():
        pytest.skip("needs ../shared/data/devices")
    return script


def test_each_kind_has_its_own_rate():
    device = Device.model_validate(RATES | {"call": "100us"})
    assert device.seconds(OPERATIONS) == pytest.approx((0.002 + 0.001, 0.001 + 0.002 + 0.004 + 0.008))
    assert device.seconds(OPERATIONS, forward=True) == pytest.approx((0.0003, 0.0005))
    assert Device.model_validate(plain(device)) == device
    assert (device.power, device.error) == ({}, None)


def test_a_named_device_can_be_corrected():
    named, corrected = map(Device.model_validate, ("Raspberry-Pi-4", {"name": "raspberry-pi-4", "call": 0}))
    assert corrected.seconds(OPERATIONS, forward=True) == (0, named.seconds(OPERATIONS, forward=True)[1])
    assert corrected.power == named.power != {}
    assert named.error
    assert corrected.error is None


@pytest.mark.parametrize(
    ("value", "message"),
    [("raspberry-pi4", "Did you mean 'raspberry-pi-4'"), ({"matmul": "1GFLOP/s"}, "rates of convolution"), (4, "v100")],
)
def test_refusals(value, message):
    with pytest.raises(ValidationError, match=message):
        Device.model_validate(value)


def test_the_pi_4_on_model_families_that_were_left_out(script):
    errors = script.held_out(script.pi_4(), call=Device.model_validate(catalogue()["raspberry-pi-4"]["rates"]).call)
    assert len(errors) == 50
    assert np.median(errors) < 0.3


def test_the_catalogue_and_its_page_are_what_the_fit_gives(script):
    for name, entry in script.entries().items():
        fitted, stored = (Device(**each["rates"]).model_dump(exclude_none=True) for each in (entry, catalogue()[name]))
        assert fitted == pytest.approx(stored, rel=0.01)
    assert script.table(catalogue()) in (ROOT / "docs" / "devices.md").read_text("utf-8")


def test_a_profile_reproduces_its_step(tmp_path):
    scenario = {
        "clients": 2,
        "problem": {"data": "digits", "model": "mlp"},
        "methods": {"fedavg": {"batch_size": 20, "local_steps": 7}},
        "stop": {"rounds": 1},
    }
    found = fd.profile(scenario, seconds=0.02)
    results = fd.run(scenario | found.keys, tmp_path, timing_only=True, report=False, workers=1)
    assert found.figures["batch_size"] == 20
    assert results.runs["time"].iloc[0] == pytest.approx(7 * found.figures["step_s"], rel=1e-3)
