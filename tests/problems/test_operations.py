"""Counts of operations, against closed forms."""

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fedsim_des.problems.operations import count_module, count_operations
from fedsim_des.problems.problem import Problem


def count(module, *shape, dtype=torch.float32):
    def loss(module, batch):
        outputs = module(batch[0])
        return (outputs[0] if isinstance(outputs, tuple) else outputs).sum()

    return count_module(module, loss, (torch.ones(1, *shape, dtype=dtype), torch.zeros(1)))


def of_problem(**keys):
    problem = Problem.model_validate(keys)
    return count_operations(problem, problem.instance(2, 0))


def test_an_mlp_needs_no_gradient_of_its_input():
    operations = of_problem(data="digits", model={"kind": "mlp", "hidden": 30})
    first, second = 64 * 30, 30 * 10
    assert operations.forward.per_sample.matmul == 2 * (first + second)
    assert operations.training.per_sample.matmul == 4 * first + 6 * second
    assert operations.training.per_step.elementwise == pytest.approx(first + second + 40, abs=5)
    assert 1 < operations.flops() / (4 * first + 6 * second) < 1.03
    assert operations.training.per_sample.calls == 0 < operations.forward.per_step.calls


def test_a_quadratic_is_elementwise_in_its_dimension():
    small, large = (of_problem(data={"kind": "quadratic", "dimension": d}) for d in (100, 200))
    assert large.flops() == 2 * small.flops() == 2 * small.training.per_sample.elementwise
    assert small.flops(forward=True) == 4 * 100


@pytest.mark.parametrize(("frozen", "passes"), [(0, (1, 2, 3)), (1, (2, 2, 3)), (2, (2, 3, 2))])
def test_frozen_layers_pass_on_gradients_only_if_an_earlier_one_needs_them(frozen, passes):
    module = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7), nn.Linear(7, 11))
    module[frozen].requires_grad_(False)
    assert count(module, 3).training.per_sample.matmul == 2 * (passes[0] * 15 + passes[1] * 35 + passes[2] * 77)


@pytest.mark.parametrize(
    ("layer", "kind", "products"),
    [
        (nn.Conv2d(4, 6, 3), "convolution", 6 * 6 * 6 * 4 * 9),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), "convolution", 6 * 3 * 3 * 2 * 9),
        (nn.Conv2d(4, 8, 3, groups=4), "depthwise", 8 * 6 * 6 * 9),
        (nn.Conv2d(4, 6, 1), "convolution", 6 * 64 * 4),
        (nn.ConvTranspose2d(4, 6, 3, stride=2), "convolution", 4 * 64 * 6 * 9),
    ],
)
def test_convolutions(layer, kind, products):
    operations = count(nn.Sequential(nn.BatchNorm2d(4), layer), 4, 8, 8)
    assert getattr(operations.forward.per_sample, kind) == 2 * products
    assert getattr(operations.training.per_sample, kind) == 6 * products
    assert getattr(count(layer, 4, 8, 8).training.per_sample, kind) == 4 * products


@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers(layer, gates):
    length, inputs, units = 7, 5, 6
    operations = count(layer(inputs, units, batch_first=True), length, inputs)
    assert operations.forward.per_sample.matmul == 2 * length * gates * units * (inputs + units)
    # Neither the inputs nor the first state need a gradient.
    assert operations.training.per_sample.matmul == 2 * gates * units * (2 * length * inputs + (3 * length - 1) * units)


def test_a_transformer_layer_despite_its_fast_path():
    length, width, hidden = 9, 8, 16
    layer = nn.TransformerEncoderLayer(width, 2, hidden, dropout=0, batch_first=True)
    operations = count(nn.Sequential(nn.Embedding(1000, width), layer), length, dtype=torch.int64)
    products = length * (4 * width**2 + 2 * width * hidden + 2 * length * width)
    assert operations.forward.per_sample.matmul == 2 * products
    assert operations.training.per_sample.matmul == 6 * products
    assert torch.backends.mha.get_fastpath_enabled()
    assert torch.backends.mkldnn.enabled


def test_attention_that_insists_on_the_fused_kernel():
    class Fused(nn.LayerNorm):
        def forward(self, x):
            with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                return nn.functional.scaled_dot_product_attention(*[super().forward(x)] * 3)

    assert count(Fused(4), 2, 9, 4).training.per_sample.matmul == 6 * (2 * 2 * 9 * 9 * 4)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_look_up_reads_its_rows_alone_and_a_step_writes_the_whole_table(layer):
    operations = count(layer(1000, 8), 5, dtype=torch.int64)
    assert 5 * 8 <= operations.flops(forward=True) < operations.flops() <= 3 * 5 * 8
    assert operations.forward.per_step.flops < 10
    assert operations.training.per_step.flops == pytest.approx(2 * 8000, abs=10)


def test_elementwise_layers_count_one_for_each_value():
    module = nn.Sequential(nn.LayerNorm(8), nn.ReLU(), nn.Flatten(), nn.Tanh())
    assert count(module, 3, 8).flops(forward=True) == 4 * 24


def test_bilinear():
    class Square(nn.Bilinear):
        def forward(self, x):
            return super().forward(x, x)

    assert count(Square(4, 4, 3), 4).forward.per_sample.matmul == 2 * 4 * 4 * 3
