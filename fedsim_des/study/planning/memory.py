"""An estimate of the most memory that a worker holds at once."""

from dataclasses import dataclass

import psutil

from fedsim_des.core.errors import InputError, collected_notes
from fedsim_des.problems.models import ModuleModel
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.planning.tuning import Search

PROCESS_BYTES = 512 * 2**20
"""What a worker takes besides its data: Python, its libraries and the engine's caches."""
CLIENT_BYTES = 200
ROW_BYTES = 40
"""For each seed: a row's place in its split, and its weight in a score."""
DEALING_BYTES = 64
"""For each row, while one seed's are held out and dealt."""


@dataclass(frozen=True)
class Footprint:
    """The memory of one point's data."""

    shared: int = 0
    each: int = 0
    """What each seed of a group adds."""
    inputs: int = 0
    """The part of `shared` that training reads."""
    reading: int = 0
    """The peak before any run starts, while the data is held both as it was read and as the model takes it."""

    @classmethod
    def of(cls, setup: Setup) -> "Footprint":
        with collected_notes():
            instance = setup.instance(setup.scenario.seeds[0])
        if instance is None or instance.origin is None:
            return cls()
        source, rows = instance.origin.shared_bytes, sum(map(len, instance.origin.kept.values()))
        scaled = setup.data_bytes if instance.moments else 0
        shared, each = DEALING_BYTES * rows, ROW_BYTES * rows + scaled
        if setup.data_per_seed and not scaled:
            each += source
        else:
            shared += source
        if setup.scenario.instance != "per_seed":
            shared, each = shared + each, 0
        return cls(shared, each, 0 if setup.data_per_seed else setup.data_bytes, 2 * source)

    def worker_bytes(self, search: Search, device: str) -> int:
        """For the hungriest of a method's settings."""
        setting, seeds = search.setup.setting, len(search.setup.scenario.seeds)
        cases = [search.case(index) for index in range(len(search.candidates))]
        # A torch device has a copy of the data, which only a CUDA card keeps in memory of its own.
        copies = 1 if device == "cpu" or device.startswith("cuda") else 2
        own = copies * self.each + CLIENT_BYTES * setting.clients
        module = _module_bytes(search.setup)
        # A checkpoint holds the vectors a second time.
        runs = max(case.group_size(seeds, device) * (own + 2 * case.state_bytes) for case in cases)
        needed = PROCESS_BYTES + module + max(self.reading, self.shared + (copies - 1) * self.inputs + runs)
        if needed > (total := psutil.virtual_memory().total):
            vector_bytes, advice = (
                max(case.state_bytes for case in cases),
                "use fewer rows or features in `problem.data`",
            )
            if vector_bytes > search.setup.data_bytes:
                vectors = vector_bytes // (setting.layout.size * setting.layout.value_bytes)
                advice = f"it holds {vectors:,} vectors of {setting.layout.size:,} parameters: "
                advice += "lower `cohort` or `clients`, or choose a smaller `problem.model`"
            if search.setup.base_bytes > max(vector_bytes, search.setup.data_bytes):
                advice = "choose a `problem.model` with fewer frozen parameters"
            sizes = f"needs about {needed / 2**30:,.1f} GiB, and this machine has {total / 2**30:.1f}"
            raise InputError(f"{sizes}; {advice}")
        return needed


def _module_bytes(setup: Setup) -> int:
    """A template and two copies, which share the base. That is held twice while a further seed's module is built."""
    model = setup.scenario.problem and setup.scenario.problem.model
    if setup.setting.timing_only or not isinstance(model, ModuleModel):
        return 0
    return model.library_bytes + 3 * setup.setting.layout.bytes + setup.base_bytes * min(len(setup.scenario.seeds), 2)
