"""Frozen parameters, which a folder holds once for all its runs."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

import safetensors.numpy

from fedsim_des.core.stored import base_path, is_whole
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.storing.folder import replacing


def keep_bases(folder: Path, setups: Iterable[Setup]) -> None:
    """Write those that are missing or damaged. They never pass through a worker, as they may be large."""
    for setup in setups:
        if not setup.base_name or is_whole(path := base_path(folder, setup.base_name)):
            continue
        problem, instance = setup.scenario.problem, setup.instance(setup.scenario.seeds[0])
        template = problem and instance and problem.template(instance)
        assert template
        with replacing(path) as temporary:
            safetensors.numpy.save_file(template.base, temporary, {"aliases": json.dumps(template.aliases)})
            temporary.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private.
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
