"""CUDA graphs: a local step is dozens of small kernels, so it is recorded once and then launched as one."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from fedsim_des.engine.arrays import Array
from fedsim_des.engine.path import Batch

LEAST_STEPS = 8
"""A recording launches nothing and costs more than a step does, so fewer steps are run as they are."""


class Recorder:
    """One device's stream for recording, and its latest graph, whose memory the next one takes over."""

    def __init__(self, device: Any) -> None:
        from torch import cuda

        self.cuda, self.device, self.stream = cuda, device, cuda.Stream(device)
        self.graph: Any = None

    def run(
        self, step: Callable[[Sequence[Batch]], None], steps: Iterator[Sequence[Batch]], logs: Sequence[list[Array]]
    ) -> None:
        """Call `step` on each of `steps`, which are single batches of one shape.

        From its second call on, `step` must launch the same kernels, change its arrays only in place, and do nothing
        else but append at most one array to each of `logs`.
        """
        usual = self.cuda.current_stream(self.device)
        self.stream.wait_stream(usual)
        with self.cuda.stream(self.stream):
            step(next(steps))  # The libraries set themselves up, which they cannot do in a recording.
            (second,) = next(steps)
            fixed = second._replace(targets=second.targets.clone(), weights=second.weights.clone())
            lengths = [len(log) for log in logs]
            self._record(lambda: step([fixed]))
            outputs = [(log, log.pop()) for log, length in zip(logs, lengths, strict=True) if len(log) > length]
            for (batch,) in chain([[second]], steps):
                for place, given in zip(fixed[:3], batch[:3], strict=True):
                    if place is not given:
                        place.copy_(given)
                self.graph.replay()
                for log, output in outputs:
                    log.append(output.clone())
        usual.wait_stream(self.stream)

    def _record(self, launch: Callable[[], None]) -> None:
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache, in every round.
        graph = self.cuda.CUDAGraph()
        graph.capture_begin(pool=self.graph and self.graph.pool(), capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
        self.graph = graph


@cache
def recorder(device: Any) -> Recorder | None:
    return Recorder(device) if getattr(device, "type", None) == "cuda" else None
