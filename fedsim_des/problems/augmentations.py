"""Random changes to the inputs of each training minibatch."""

import inspect
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from pydantic import Field

from fedsim_des.core.options import Component, plain
from fedsim_des.core.usercode import check_keywords, keyed_globals, reference_to
from fedsim_des.problems.fields import Fields, unpacked


class Augmentation(Component, family="augmentation"):
    """A change to each minibatch's inputs, drawn anew every time."""

    uses_globals: ClassVar[bool] = False
    """Whether it may draw from the global generators, which threads cannot share."""

    def apply(self, x: NDArray, fields: Fields, rng: np.random.Generator) -> NDArray:
        """The batch as the model is to see it, in the same shape. `x` is a copy."""
        raise NotImplementedError

    @classmethod
    def adopt(cls, code: Any, options: dict[str, Any]) -> Any:
        if not callable(code):
            raise ValueError(f"{reference_to(code)} must be a function of a batch of inputs")
        own = OwnAugmentation(code=code, options=options)
        check_keywords(options, inspect.signature(code).parameters, f"option of {reference_to(code)}:")
        return own


class CropFlip(Augmentation, kind="crop_flip"):
    """Each image is padded with zeros, cropped back to its size at a random place, and mirrored half of the time."""

    padding: Annotated[int, Field(ge=0, le=256)] = 4
    """The most pixels by which an image moves each way."""
    flip: bool = True
    """Whether to mirror left and right, which does not suit digits or letters."""

    def apply(self, x: NDArray, fields: Fields, rng: np.random.Generator) -> NDArray:
        if x.ndim not in (3, 4) or x.dtype.kind != "f":
            raise ValueError(
                f"crop_flip needs images, and a sample is {x.dtype} of shape {x.shape[1:]}. "
                "If it is a flattened image, give `data.shape`, such as [1, 28, 28]"
            )
        last = x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 4
        images = np.moveaxis(x, 3, 1) if last else x.reshape(len(x), -1, *x.shape[-2:])
        padded = np.pad(images, [(0, 0), (0, 0), (self.padding,) * 2, (self.padding,) * 2])
        top, left = rng.integers(2 * self.padding + 1, size=(2, len(x)))
        crops = sliding_window_view(padded, images.shape[2:], (2, 3))[np.arange(len(x)), :, top, left]
        if self.flip:
            mirrored = rng.random(len(x)) < 0.5
            crops[mirrored] = crops[mirrored, ..., ::-1]
        return np.moveaxis(crops, 1, 3) if last else crops.reshape(x.shape)


class OwnAugmentation(Augmentation):
    """The user's function of a batch: a tensor, or a dict of them. It is also given `rng`, if it names that."""

    uses_globals = True

    code: Any
    """The function, or a class that makes one."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Further keyword arguments for the code."""

    def apply(self, x: NDArray, fields: Fields, rng: np.random.Generator) -> NDArray:
        import torch

        given: Any = unpacked(torch.from_numpy(x), fields) if len(fields) > 1 else torch.from_numpy(x)
        with keyed_globals(int(rng.integers(2**32))), torch.no_grad():
            if isinstance(self.code, type):
                found = self.code(**self.options)(given)
            else:
                found = self.code(given, **self.options, **({"rng": rng} if self._takes_rng else {}))
        if len(fields) > 1:
            if not isinstance(found, dict) or found.keys() != {field.name for field in fields}:
                raise ValueError(f"it must return a dict of {', '.join(field.name for field in fields)}")
            parts = [_shaped(found[name], (len(x), *shape)).reshape(len(x), -1) for name, shape, _ in fields]
            return np.concatenate(parts, 1)
        return _shaped(found, x.shape)

    @cached_property
    def _takes_rng(self) -> bool:
        return "rng" in inspect.signature(self.code).parameters

    def __plain__(self) -> Any:
        return {"kind": reference_to(self.code), **plain(self.options)} if self.options else reference_to(self.code)


def _shaped(found: Any, shape: tuple[int, ...]) -> NDArray:
    if tuple(getattr(found, "shape", ())) != shape:
        gave = f"shape {tuple(found.shape)}" if hasattr(found, "shape") else type(found).__name__
        raise ValueError(f"it must return inputs of the shape that it got, {shape}, and gave {gave}")
    return np.asarray(found)
