"""Vectors of float32 for Numba, which on its own keeps no tile of a matrix product in registers.

In compiled code they have `+ - * /`. A scalar or a shorter vector is repeated to the length of the other operand.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing import signature
from numba.extending import lower_builtin, models, register_model, type_callable

_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
LANES, GROUP = (16, 4) if "+avx512f" in _FEATURES else (8, 2) if "+avx" in _FEATURES else (4, 4)
"""The values in a register, and the registers in a strip. Four strips and their operands fit the processor's own."""
STRIP = LANES * GROUP
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_MATRIX = types.float32[:, :]
intrinsic: Any = extending.intrinsic  # Callers leave out the first argument, which a type checker cannot know.


class Vector(types.Type):
    def __init__(self, size: int) -> None:
        super().__init__(f"Vector({size})")
        self.size = size


@register_model(Vector)
class _Registers(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(_FLOAT, kind.size))


@intrinsic(prefer_literal=True)
def zeros(_: Any, size: Any) -> Any:
    return Vector(size.literal_value)(size), lambda context, _, call, __: context.get_constant_null(call.return_type)


@intrinsic
def view(_: Any, memory: Any, start: Any, rows: Any, columns: Any) -> Any:
    """`memory[start:]` as a matrix, at no cost. It does not keep `memory` alive."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        whole = context.make_array(memory)(context, builder, values[0])
        matrix, size = context.make_array(_MATRIX)(context, builder), values[3].type(4)
        data, strides = builder.gep(whole.data, values[1:2]), [builder.mul(values[3], size), size]
        context.populate_array(matrix, data=data, shape=values[2:], strides=strides, itemsize=size, meminfo=None)
        return matrix._getvalue()

    return _MATRIX(memory, types.intp, types.intp, types.intp), emit


@intrinsic
def load(_: Any, matrix: Any, row: Any, column: Any, like: Any) -> Any:
    """As many values as `like` has, from this place along a row that is contiguous. Nothing checks the bounds."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, call, values, values[3].type), align=4)

    return like(matrix, types.intp, types.intp, like), emit


@intrinsic
def load_group(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    """A strip made of one register from each of `GROUP` rows."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        rows = [builder.add(values[1], values[1].type(offset)) for offset in range(GROUP)]
        register = ir.VectorType(_FLOAT, LANES)
        places = [_address(context, builder, call, (values[0], each, values[2]), register) for each in rows]
        return _join(builder, [builder.load(place, align=4) for place in places])

    return Vector(STRIP)(matrix, types.intp, types.intp), emit


@intrinsic
def store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, call: Any, values: Any) -> None:
        builder.store(values[3], _address(context, builder, call, values, values[3].type), align=4)

    return types.void(matrix, types.intp, types.intp, vector), emit


@intrinsic
def register_sums(_: Any, strips: Any) -> Any:
    """For each of a tuple of strips, the sums of its registers. Taken together, they need far fewer shuffles."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        joined, run = _join(builder, cgutils.unpack_tuple(builder, values[0])), LANES
        while run := run // 2:
            firsts = [index for index in range(joined.type.count) if not index & run]
            joined = builder.fadd(_pick(builder, joined, firsts), _pick(builder, joined, (i + run for i in firsts)))
        sums = [_pick(builder, joined, range(first, first + GROUP)) for first in range(0, joined.type.count, GROUP)]
        return context.make_tuple(builder, call.return_type, sums)

    return types.UniTuple(Vector(GROUP), strips.count)(strips), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        kind = ir.FunctionType(_FLOAT, [_FLOAT, values[0].type])
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.vector.reduce.fadd.v{vector.size}f32")
        return builder.call(function, [_FLOAT(0), values[0]], fastmath=("reassoc",))

    return types.float32(vector), emit


def _longest(*kinds: Any) -> Vector | None:
    return max((kind for kind in kinds if isinstance(kind, Vector)), key=lambda kind: kind.size, default=None)


def _elementwise(emit_one: Callable[..., Any]) -> Callable[..., Any]:
    """Emits `emit_one(builder, *vectors)` on the operands, each brought to the result's length."""

    def emit(context: Any, builder: Any, call: Any, values: Any) -> Any:
        operands = []
        for kind, value in zip(call.args, values, strict=True):
            if not isinstance(kind, Vector):
                scalar = context.cast(builder, value, kind, types.float32)
                value = builder.insert_element(ir.VectorType(_FLOAT, 1)(None), scalar, _INT(0))
            operands.append(_pick(builder, value, (i % value.type.count for i in range(call.return_type.size))))
        return emit_one(builder, *operands)

    return emit


@intrinsic
def where_below(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, and `otherwise` elsewhere, also where either is NaN."""
    emit = _elementwise(lambda builder, a, b, *options: builder.select(builder.fcmp_ordered("<", a, b), *options))
    return signature(_longest(a, b), a, b, then, otherwise), emit


@intrinsic
def bits_to_exponent(_: Any, vector: Any) -> Any:
    """Move each value's last bits into its exponent."""

    def emit_one(builder: Any, value: Any) -> Any:
        whole = ir.VectorType(_INT, vector.size)
        return builder.bitcast(builder.shl(builder.bitcast(value, whole), whole(23)), value.type)

    return vector(vector), _elementwise(emit_one)


def _define(instruction: str, *operators: Any) -> None:
    emit = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    for each in operators:
        type_callable(each)(lambda _: lambda a, b: _longest(a, b))
        for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
            lower_builtin(each, *kinds)(emit)


_define("fadd", operator.add, operator.iadd)
_define("fsub", operator.sub, operator.isub)
_define("fmul", operator.mul, operator.imul)
_define("fdiv", operator.truediv)


def _address(context: Any, builder: Any, call: Any, values: Any, kind: Any) -> Any:
    matrix = context.make_array(call.args[0])(context, builder, values[0])
    first = cgutils.get_item_pointer(context, builder, call.args[0], matrix, values[1:3])
    return builder.bitcast(first, kind.as_pointer())


def _pick(builder: Any, vector: Any, indices: Iterable[int], more: Any = None) -> Any:
    indices = list(indices)
    return builder.shuffle_vector(vector, more or vector, ir.VectorType(_INT, len(indices))(indices))


def _join(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_pick(builder, first, range(2 * first.type.count), second) for first, second in pairs]
    return vectors[0]
