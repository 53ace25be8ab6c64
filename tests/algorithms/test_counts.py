"""No whole-number option of a method is without a limit."""

import re

import pytest
from pydantic import ValidationError

from fedsim_des import algorithms, samplers
from fedsim_des.core.options import Component


def test_every_count_has_a_stated_limit():
    checked = set()
    for family in Component.families.values():
        for kind in family.kinds.values():
            if not kind.__module__.startswith((algorithms.__name__, samplers.__name__)):
                continue
            for key in (
                key for key, field in kind.model_fields.items() if re.search(r"\bint\b", str(field.annotation))
            ):
                if key == "delegate":  # A client's number, which is checked against the fleet.
                    continue
                with pytest.raises(ValidationError) as refusal:
                    kind.model_validate({key: 10**12})
                assert any(e["loc"][:1] == (key,) and "less than" in e["msg"] for e in refusal.value.errors()), key
                checked.add(key)
    assert checked > {"local_steps", "local_epochs", "buffer", "concurrency", "cohort", "candidates", "steps"}
