"""Figures go on a user's axes and into notebooks, and quantities are shown in units that suit them."""

import numpy as np
import pytest
from matplotlib.figure import Figure

from fedsim_des.analysis.intervals import median_limits
from fedsim_des.analysis.wording import readable, with_unit


@pytest.mark.parametrize(
    ("value", "unit", "text"),
    [
        (3946265, "B/s", "31.6 Mbit/s"),
        (999_900, "B", "1.00 MB"),
        (0.02, "s", "20 ms"),
        (0, "s", "0 s"),
        (719, "s", "719 s"),
        (1800, "s", "30 min"),
        (36000, "s", "10 h"),
        (0.5, "W", "500 mW"),
        (2e10, "FLOP/s", "20 GFLOP/s"),
    ],
)
def test_a_quantity_gets_the_unit_that_suits_it(value, unit, text):
    assert with_unit(value, unit) == text


def test_a_metric_is_named_in_words():
    assert readable("test_auroc_p10") == "test AUROC, 10th percentile of clients"
    assert readable("train_loss_p2") == "training loss, 2nd percentile of clients"


def test_every_plot_draws_on_the_axes_that_it_is_given(folder, toy):
    plot = folder(toy(["a", "b"], 2)).plot
    draws = [plot.curves, plot.comparison, plot.sweep, plot.time_breakdown, plot.progress, plot.loss]
    figure = Figure((5, 5))
    for draw in (*draws, lambda ax: plot.timeline("a", ax=ax)):
        axes = figure.add_subplot()
        assert draw(ax=axes) is axes
        assert axes.has_data()
        assert axes.get_legend()
    assert figure.get_figheight() == 5
    assert not figure.legends


def test_long_times_are_ticked_in_round_hours_and_a_notebook_gets_a_picture(folder):
    runs = [{"method": "a", "seed": 0, "status": "budget", "rounds": 1, "time": 36000}]
    metrics = [{"method": "a", "seed": 0, "round": n, "time": 36000 * n, "train_loss": 1} for n in (0, 1)]
    figure = folder({"runs": runs, "metrics": metrics}).plot.progress()
    assert figure._repr_png_()[0].startswith(b"\x89PNG")
    axes = figure.axes[0]
    ticks = {label.get_text(): label.get_position()[0] for label in axes.get_xticklabels()}
    assert (axes.get_xlabel(), ticks["2"], ticks["10"]) == ("simulated time (h)", 7200, 36000)


@pytest.mark.parametrize("seeds", [3, 5, 6, 20])
def test_a_final_metrics_interval_covers_the_true_median(seeds):
    studies = np.random.default_rng(0).lognormal(0, 0.5, (1000, seeds))
    limits = np.array([median_limits(values, logarithmic=True) for values in studies])
    assert 0.93 < np.mean((limits[:, 0] < 1) & (limits[:, 1] > 1)) < 0.985


def test_final_metrics_have_intervals_in_the_summary(folder):
    runs = [{"method": "a", "seed": seed, "status": "budget", "rounds": 1, "time": 1, "cost": 1} for seed in range(10)]
    metrics = [
        {"method": "a", "seed": seed, "round": 1, "time": 1, "cost": 1, "train_loss": seed + 1} for seed in range(10)
    ]
    row = folder({"runs": runs, "metrics": metrics}).summary().iloc[0]
    # Of ten values, the second and the ninth hold the median with probability 1 - 2 * 11 / 1024.
    assert row[["final_train_loss", "final_train_loss_low", "final_train_loss_high"]].tolist() == [5.5, 2, 9]
