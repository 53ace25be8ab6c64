"""Count what PyTorch's operators compute, as they are dispatched."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fedsim_des.core.operations import Counts
from fedsim_des.problems.outputs import parts_of

_LEFT_FACTOR = dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot"), 0) | dict.fromkeys(
    ("addmm", "baddbmm", "addbmm", "addmv", "_addmm_activation"), 1
)
"""For each product, the place of its left factor among the arguments."""
_LOOKUPS = {"embedding", "index", "index_select", "gather", "take", "nll_loss_forward"}
"""They read only as much of their table as they return."""
_FREE = {"_unsafe_view", "_local_scalar_dense", "empty", "empty_like", "empty_strided", "new_empty", "detach_"}


def counted(code: Callable[..., object], *arguments: Any) -> Counts:
    """The operations of a call."""
    with _unfused(), _Counter() as counter:
        code(*arguments)
    return Counts(**counter.counts)


@contextmanager
def _unfused() -> Iterator[None]:
    """Fused kernels for LSTMs, attention and whole transformer layers would hide their products."""
    mkldnn, mha = torch.backends.mkldnn, torch.backends.mha
    before = mkldnn.enabled, mha.get_fastpath_enabled()
    mkldnn.enabled = False  # type: ignore[assignment]
    mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        mkldnn.enabled = before[0]
        mha.set_fastpath_enabled(before[1])


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise torch imports its compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view and torch.Tag.inplace_view not in func.tags and name not in _FREE:
            self.counts.update(calls=1, **_operations(name, args, result))
        return result


def _operations(name: str, args: Any, result: Any) -> dict[str, int]:
    if (place := _LEFT_FACTOR.get(name.removesuffix("_"))) is not None:
        left, right = args[place : place + 2]
        return {"matmul": 2 * _size(left) * (right.shape[-1] if right.ndim > 1 else 1)}
    if name in ("convolution", "_convolution"):
        return _convolution(args[0], args[1], result, transposed=args[6], groups=args[8])
    if name == "convolution_backward":
        return _convolution(args[1], args[2], args[0], transposed=args[7], groups=args[9], passes=sum(args[10][:2]))
    if name.startswith("_scaled_dot_product_flash_attention"):
        # Only a module that insists on the fused kernel gets here.
        backward = name.endswith("backward")
        query, key, value = args[backward : backward + 3]
        scores = prod(query.shape[:-1]) * key.shape[-2]
        return {"matmul": 2 * scores * (query.shape[-1] + value.shape[-1]) * (1 + backward), "elementwise": scores}
    if name == "_trilinear":
        # nn.Bilinear: the weights, once for each sample.
        return {"matmul": 2 * prod(torch.broadcast_shapes(*map(_expanded, args[:3], args[3:6])))}
    if name in _LOOKUPS:
        return {"elementwise": max(_sizes(result))}
    if "embedding_bag" in name:
        forward = "backward" not in name
        return {"elementwise": args[1].numel() * args[0].shape[-1] + (0 if forward else _size(result))}
    if name == "embedding_dense_backward":
        return {"elementwise": _size(args[0]) + _size(result)}
    return {"elementwise": max(_sizes((args, result)), default=0)}


def _convolution(
    inputs: Tensor, weight: Tensor, outputs: Tensor, transposed: bool, groups: int, passes: int = 1
) -> dict[str, int]:
    """The gradient of the input, and that of the weight, each cost what the convolution did."""
    positions = inputs if transposed else outputs
    kind = "depthwise" if 1 < groups == inputs.shape[1] else "convolution"
    return {kind: 2 * passes * positions.numel() * prod(weight.shape[1:])}


def _expanded(tensor: Tensor, new_axes: list[int]) -> list[int]:
    sides = iter(tensor.shape)
    return [1 if axis in new_axes else next(sides) for axis in range(tensor.ndim + len(new_axes))]


def _size(tensor: Tensor) -> int:
    return tensor._values().numel() if tensor.is_sparse else tensor.numel()


def _sizes(values: Any) -> Iterator[int]:
    return (_size(leaf) for leaf in parts_of(values) if isinstance(leaf, Tensor))
