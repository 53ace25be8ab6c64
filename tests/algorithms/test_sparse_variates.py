"""Control variates that are read from sparse updates."""

import pytest


@pytest.mark.parametrize(
    "method", [{"algorithm": "scaffold", "cohort": 5, "local_steps": 5}, {"algorithm": "scaffnew", "probability": 0.3}]
)
def test_top_k_converges_by_default_and_error_feedback_would_not(simulate, method):
    sparse = {"kind": "top_k", "fraction": 0.1}
    results = simulate(
        {
            "clients": 15,
            "seeds": 1,
            "problem": {"data": "digits", "partition": {"kind": "dirichlet", "alpha": 0.5}},
            "defaults": {"compression": sparse},
            "methods": {"default": method, "twice": method | {"compression": sparse | {"error_feedback": True}}},
            "stop": {"rounds": 150},
            "evaluate": {"every": 150},
        }
    )
    default, twice = results.summary()["final_train_loss"]
    assert default < 0.7
    assert twice > 2.3
