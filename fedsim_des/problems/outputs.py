"""Reading a model's outputs: where the classes lie, whether they are probabilities, and the default losses."""

import copy
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedsim_des.problems.instance import Instance

if TYPE_CHECKING:
    from torch import Tensor

_KEEPS_RANGE = re.compile(
    r"(\w*View|Reshape|Squeeze|Unsqueeze|Select|Slice|Index|Permute|Transpose|T|Clone|ToCopy|Clamp\w*|Mean|Cat|Stack)Back"
)


def by_position(outputs: "Tensor", targets: "Tensor", classes_second: bool = False) -> "Tensor":
    """As (labels, classes). Sequences may have their classes last or, as torch's losses take them, second."""
    if outputs.ndim == 2 and targets.ndim == 1:
        return outputs
    second = outputs.ndim > 2 and (outputs.shape[0], *outputs.shape[2:]) == targets.shape
    if second and (classes_second or outputs.shape[:-1] != targets.shape):
        outputs = outputs.movedim(1, -1)
    return outputs.reshape(targets.numel(), -1)


def map_outputs(function: Callable[..., Any], outputs: Any, *more: Any) -> Any:
    """Apply it to each part of nested tuples, lists and dicts, with the same part of each of `more`."""
    if isinstance(outputs, dict):
        mapped = copy.copy(outputs)
        for key, part in outputs.items():
            mapped[key] = map_outputs(function, part, *(other[key] for other in more))
        return mapped
    if not isinstance(outputs, tuple | list):
        return function(outputs, *more)
    parts = [map_outputs(function, *alike) for alike in zip(outputs, *more, strict=True)]
    return getattr(outputs, "_make", type(outputs))(parts)


def parts_of(outputs: Any) -> list[Any]:
    if not isinstance(outputs, dict | tuple | list):
        return [outputs]
    return [part for each in (outputs.values() if isinstance(outputs, dict) else outputs) for part in parts_of(each)]


def scores_in(outputs: Any) -> "Tensor":
    """If the model returns several things: its `logits`, or else the first that is more than one number."""
    if hasattr(outputs, "shape"):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, dict) else getattr(outputs, "logits", None)
    parts = parts_of(outputs if logits is None else logits)
    return next((part for part in parts if getattr(part, "ndim", 0)), parts[0])


def with_scores(outputs: Any, scores: "Tensor") -> Any:
    own = scores_in(outputs)
    return map_outputs(lambda part: scores if part is own else part, outputs)


def of_rows(outputs: Any, rows: Any, samples: int) -> Any:
    """Some samples' outputs, also where their positions are flattened into the first axis."""

    def select(part: Any) -> Any:
        if not getattr(part, "ndim", 0) or len(part) % samples:
            return part
        return part.unflatten(0, (samples, -1))[rows].flatten(0, 1)

    return map_outputs(select, outputs)


def cross_entropy(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    import torch

    functional, logits, labels = torch.nn.functional, by_position(outputs, targets), targets.flatten()
    if logits.shape[1] == 1:
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels.to(logits.dtype), reduction="none")
    return functional.cross_entropy(logits, labels, reduction="none")


def squared_error(outputs: "Tensor", targets: "Tensor") -> "Tensor":
    return (outputs.reshape(targets.shape) - targets).square()


def ends_in(outputs: "Tensor") -> str:
    """The last operation that did more than rearrange, clamp or average the outputs, as autograd names it."""
    node: Any = outputs.grad_fn
    while node is not None and _KEEPS_RANGE.match(node.name()):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0].lower()


def check_outputs(outputs: Any, targets: "Tensor", instance: Instance) -> None:
    """Raise ValueError unless the default loss can take them."""
    if not hasattr(outputs, "shape"):
        raise ValueError(f"it returns a {type(outputs).__name__}; return a tensor, alone or first in a tuple or dict")
    shapes = f"their shapes are {tuple(outputs.shape)} and {tuple(targets.shape)}"
    found, wanted = ([size for size in tensor.shape if size != 1] for tensor in (outputs, targets))
    if instance.multilabel and outputs.numel() != targets.numel():
        raise ValueError(f"{shapes}, and the data needs one output for each of its {instance.outputs} labels")
    if instance.task == "regression":
        if outputs.numel() != targets.numel() or found[0] not in (len(targets), targets.numel()):
            raise ValueError(f"{shapes}, and the data needs {instance.outputs} outputs")
        return
    labels = (wanted, [targets.numel()])
    if found not in labels and found[:-1] not in labels and found[:1] + found[2:] != wanted:
        form = ", ".join(["samples", *map(str, wanted[1:]), "classes"])
        raise ValueError(f"{shapes}, and the default loss needs one score for each class of each label: ({form})")
    scores = by_position(outputs, targets).detach()
    if scores.shape[1] < instance.classes and (scores.shape[1], instance.classes) != (1, 2):
        raise ValueError(f"{shapes}, and the data needs {instance.outputs} outputs")
    sums_to_one = scores.shape[1] > 1 and scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 1e-5
    last = "softmax" if sums_to_one else ends_in(outputs)
    if last in ("sigmoid", "hardsigmoid", "softmax") or (last, scores.shape[1]) == ("logsigmoid", 1):
        other = "give nn.BCELoss() as `loss`" if (last, scores.shape[1]) == ("sigmoid", 1) else "give your own `loss`"
        raise ValueError(
            f"it ends in a {last}, so it gives probabilities, and the default loss, cross-entropy, takes logits. "
            f"Remove the {last}, or {other}"
        )
    if (last, scores.shape[1]) == ("logsoftmax", 1):
        raise ValueError("it ends in a log-softmax of one output, which is always 0. Remove it")
