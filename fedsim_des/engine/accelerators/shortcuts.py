"""The reference with less Python around each step, and with images in the layout that convolutions prefer."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context
from fedsim_des.engine.blockwise.primitives import Batch, Stack
from fedsim_des.engine.reference.autograd import Gradients, Reference, write
from fedsim_des.problems.templates import copy_of


class Shortcuts(Reference):
    """Holds the engine's only private calls into torch that are there for speed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        outputs, labels = self.trial.outputs, self.trial.y
        default = self.xp is np and self.objective.loss is None and context.instance.task == "classification"
        logits = default and labels.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1
        self.plain_classifier = logits and outputs.dtype in (torch.float32, torch.float64)
        """Whether the loss's gradient is the softmax less the truth."""
        self._run_backward = torch.autograd.Variable._execution_engine.run_backward
        if self.trial.x.ndim == 4 and not self.random:  # Dropout's mask follows the layout.
            with suppress(RuntimeError), torch.no_grad():  # As from `x.view`.
                copy_of(self.trial.module)(self.trial.x.clone(memory_format=torch.channels_last))
                self.memory_format = torch.channels_last

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        filled = batch.filled
        plain = self.plain_classifier and not (self.criterion.met_padding and (batch.targets < 0).any())
        # In training, though not in evaluation, all rows of a batch weigh the same.
        if losses or not (filled and train and plain):
            return super().gradient(at, batch, out, losses, train)
        outputs = self.call(at, batch.x[0, :filled], train)
        errors = outputs.detach().softmax(1)
        values = errors.numpy().reshape(-1)
        values[_row_starts(*errors.shape) + batch.targets[0, :filled]] -= 1
        values *= batch.weights.item(0)
        gradients: Any = self.pull_back(outputs, errors)
        if all(each is not None and not each.is_sparse for each in gradients):
            torch._foreach_copy_(tuple(out.parts), gradients)
        else:
            write(gradients, out)
        return None

    def pull_back(self, values: Tensor, weights: Tensor) -> Gradients:
        """What `torch.autograd.grad` calls after its checks."""
        parameters = tuple(self.own.parameters)
        return self._run_backward(
            (values,), (weights,), False, False, parameters, allow_unreachable=True, accumulate_grad=False
        )


@lru_cache(256)
def _row_starts(rows: int, columns: int) -> np.ndarray:
    return np.arange(rows) * columns
