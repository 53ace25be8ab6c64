"""Reading a user's module as a chain of known layers, by tracing what its `forward` does."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from fedsim_des.engine.backend import UnsuitedError
from fedsim_des.problems.models import Layer, trainable

_ARGUMENTS = {
    nn.Linear: "in_features out_features bias",
    nn.Conv2d: "in_channels out_channels kernel_size stride padding dilation groups bias",
    nn.MaxPool2d: "kernel_size stride padding dilation return_indices ceil_mode",
    nn.AvgPool2d: "kernel_size stride padding ceil_mode count_include_pad divisor_override",
    nn.AdaptiveAvgPool2d: "output_size",
    nn.LeakyReLU: "negative_slope",
    nn.GELU: "approximate",
    nn.ReLU: "",
    nn.Tanh: "",
    nn.Sigmoid: "",
}
_FUNCTIONS = {
    nn.ReLU: (functional.relu, torch.relu, "relu"),
    nn.Tanh: (torch.tanh, "tanh"),
    nn.Sigmoid: (torch.sigmoid, "sigmoid"),
    nn.MaxPool2d: (functional.max_pool2d,),
    nn.AvgPool2d: (functional.avg_pool2d,),
}
_RESHAPES = (torch.flatten, torch.reshape, "flatten", "view", "reshape")


def chain_of(module: nn.Module, x: Tensor) -> list[Layer]:
    """The layers that a batch `x` passes through. Raises `UnsuitedError` unless they are all that the module does."""
    hooked = any(part._forward_hooks or part._forward_pre_hooks or part._backward_hooks for part in module.modules())
    if hooked or any(True for _ in module.buffers()):
        raise UnsuitedError
    root = nn.Sequential(module)
    try:
        graph, in_evaluation = (fx.symbolic_trace(root.train(mode)) for mode in (True, False))
        steps = list(_steps(graph, x))
    except Exception as error:  # Tracing fails in any way on code that looks at its data.
        raise UnsuitedError from error
    used = [id(parameter) for step in steps for parameter in step.parameters()]
    if graph.code != in_evaluation.code or used != list(map(id, trainable(module).values())):
        raise UnsuitedError
    return [_describe(step) for step in steps if type(step) is not nn.Identity]


def _steps(graph: fx.GraphModule, x: Tensor) -> Iterator[nn.Module]:
    """Each operation as a module, if each takes the last one's result."""
    run = fx.Interpreter(graph, garbage_collect_values=False)
    run.run(x)
    values: dict[Any, Any] = run.env
    last, *nodes = (node for node in graph.graph.nodes if isinstance(values[node], Tensor))
    for node in nodes:
        if node.args[:1] != (last,):
            raise UnsuitedError
        if node.op == "call_module":
            yield graph.get_submodule(node.target)
        elif node.target in _RESHAPES and values[node].shape == values[last].flatten(1).shape:
            yield nn.Flatten()
        elif node.op != "output":
            (kind,) = (kind for kind, functions in _FUNCTIONS.items() if node.target in functions)
            if len(node.all_input_nodes) > 1 or len(node.args) > 5:
                raise UnsuitedError
            yield kind(*node.args[1:], **node.kwargs)
        last = node


def _describe(step: Any) -> Layer:
    if type(step) is nn.Flatten and (step.start_dim, step.end_dim) == (1, -1):
        return ("Flatten",)
    plain_convolution = type(step) is not nn.Conv2d or (step.groups, step.padding_mode) == (1, "zeros")
    if type(step) not in _ARGUMENTS or not plain_convolution:
        raise UnsuitedError
    names = _ARGUMENTS[type(step)].split()
    return type(step).__name__, *(step.bias is not None if name == "bias" else getattr(step, name) for name in names)
