"""Images in the memory layout in which convolution and pooling are quickest."""

import torch

from fedsim_des.engine.accelerators.shortcuts import Shortcuts
from fedsim_des.engine.backend import Context, UnsuitedError
from fedsim_des.engine.reference.modules import Trial
from fedsim_des.problems.templates import copy_of


class ChannelsLast(Shortcuts):
    memory_format = torch.channels_last

    def __init__(self, context: Context) -> None:
        trial = context.once(Trial)
        if trial.x.ndim != 4 or trial.random:  # Dropout's mask follows the layout.
            raise UnsuitedError
        try:
            with torch.no_grad():
                copy_of(trial.module)(trial.x.clone(memory_format=self.memory_format))
        except RuntimeError as error:  # As from `x.view`.
            raise UnsuitedError from error
        super().__init__(context)
