"""Counting the training that a PyTorch client really does, whatever its settings are called."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module


class Count:
    """Optimizer steps, and the rows that the model was given for them."""

    def __init__(self) -> None:
        self.steps = self.samples = self._rows = 0
        self._model: Module | None = None
        """The first module in training since the last step. Those that it calls see the same rows."""

    def forward(self, module: "Module", inputs: tuple) -> None:
        torch = sys.modules["torch"]
        if not (self._model is None or self._model is module) or not (module.training and torch.is_grad_enabled()):
            return
        batch = next((each for each in inputs if isinstance(each, torch.Tensor) and each.ndim), None)
        # An image transform is a module too, but it has nothing to train.
        if batch is not None and any(each.requires_grad for each in module.parameters()):
            self._model, self._rows = module, self._rows + len(batch)

    def step(self, *_: Any) -> None:
        if self._rows:  # Otherwise it is a second optimizer's share of the same step.
            self.steps, self.samples = self.steps + 1, self.samples + self._rows
            self._model, self._rows = None, 0


@contextmanager
def counting() -> Iterator[Count]:
    count = Count()
    if "torch" not in sys.modules:  # Importing it would slow the jobs of a deployment that does without.
        yield count
        return
    from torch.nn.modules.module import register_module_forward_pre_hook
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_module_forward_pre_hook(count.forward), register_optimizer_step_post_hook(count.step):
        yield count
