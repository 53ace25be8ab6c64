"""The reference with less Python around each step, which is much of a small module's time."""

import numpy as np
import torch
from torch import Tensor

from fedsim_des.engine.arrays import Array
from fedsim_des.engine.backend import Context
from fedsim_des.engine.blockwise.primitives import Batch, Stack
from fedsim_des.engine.reference.autograd import Gradients, Reference, write


class Shortcuts(Reference):
    """Holds the engine's only private call into torch that is there for speed."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        outputs, labels = self.trial.outputs, self.trial.y
        default = self.xp is np and self.objective.loss is None and context.instance.task == "classification"
        logits = default and labels.ndim == 1 and outputs.ndim == 2 and outputs.shape[1] > 1
        self.plain_classifier = logits and outputs.dtype in (torch.float32, torch.float64)
        """Whether the loss's gradient is the softmax less the truth."""
        self._run_backward = torch.autograd.Variable._execution_engine.run_backward

    def gradient(self, at: Stack, batch: Batch, out: Stack, losses: bool = False, train: bool = True) -> Array:
        filled = batch.filled
        plain = self.plain_classifier and not (self.criterion.met_padding and (batch.targets < 0).any())
        # In training, though not in evaluation, all rows of a batch weigh the same.
        if losses or not (filled and train and plain):
            return super().gradient(at, batch, out, losses, train)
        outputs = self.call(at, batch.x[0, :filled], train)
        errors = outputs.detach().softmax(1)
        values = errors.numpy()
        values[np.arange(filled), batch.targets[0, :filled]] -= 1
        values *= batch.weights.item(0)
        write(self.pull_back(outputs, errors), out)
        return None

    def pull_back(self, values: Tensor, weights: Tensor) -> Gradients:
        """What `torch.autograd.grad` calls after its checks."""
        parameters = tuple(self.own.parameters)
        return self._run_backward(
            (values,), (weights,), False, False, parameters, allow_unreachable=True, accumulate_grad=False
        )
