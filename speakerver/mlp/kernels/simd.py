"""Short float32 SIMD vectors for numba, which LLVM maps to the host CPU's registers.

numba's auto-vectorizer neither keeps sums in registers across a loop nor vectorizes tanh. Here arithmetic
operators work on vectors, and a scalar operand is broadcast to all lanes. There is no bounds checking.
Intrinsics that match one operation have its conventional name: `fma`, `maximum`, `load`, `store`, `splat`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f"))

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)

# Untyped, because numba's stub does not express that callers omit the first parameter.
intrinsic: Any = extending.intrinsic


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.width))


def _create_index_vector(values: Any) -> ir.Constant:
    return ir.Constant(ir.VectorType(_INT, len(values)), list(values))


def _emit_broadcast(builder: Any, number: Any, width: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(number.type, width), ir.Undefined), number, _INT(0))
    return builder.shuffle_vector(first, first, _create_index_vector([0] * width))


def _emit_call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    prototype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), arguments)


def _emit_fma(builder: Any, *operands: Any) -> Any:
    value_type = operands[0].type
    suffix = f"v{value_type.count}f32" if isinstance(value_type, ir.VectorType) else "f32"
    return _emit_call(builder, f"llvm.fmuladd.{suffix}", value_type, list(operands))


def _get_result_type(value_types: Any) -> Any:
    return next((value_type for value_type in value_types if isinstance(value_type, Vector)), types.float32)


def _create_lanewise_generator(emit_code: Callable[..., Any]) -> Callable[..., Any]:
    """Return a code generator that casts all operands to the result type and calls `emit_code(builder, *operands)`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def convert_operand(value: Any, value_type: Any) -> Any:
            if isinstance(value_type, Vector):
                return value
            number = context.cast(builder, value, value_type, types.float32)
            result = signature.return_type
            return _emit_broadcast(builder, number, result.width) if isinstance(result, Vector) else number

        return emit_code(builder, *map(convert_operand, values, signature.args, strict=True))

    return generate_code


def _define_operator(symbol: Any, emit_code: Callable[..., Any]) -> None:
    def infer_type(left: Any, right: Any) -> Any:
        result = _get_result_type((left, right))
        return result if isinstance(result, Vector) else None

    type_callable(symbol)(lambda context: infer_type)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *operands)(_create_lanewise_generator(emit_code))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)


@intrinsic
def fma(typing_context: Any, left: Any, right: Any, addend: Any) -> Any:
    """Return left * right + addend in float32, for vectors or scalars."""
    return _get_result_type((left, right, addend))(left, right, addend), _create_lanewise_generator(_emit_fma)


def _emit_maximum(builder: Any, value: Any, floor: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", floor, value), floor, value)


@intrinsic
def maximum(typing_context: Any, value: Any, floor: Any) -> Any:
    """Return the lanewise maximum. A NaN in `value` propagates."""
    return _get_result_type((value, floor))(value, floor), _create_lanewise_generator(_emit_maximum)


@intrinsic
def select_positive(typing_context: Any, test: Any, value: Any) -> Any:
    """`value` where `test` is above 0, and 0 elsewhere."""

    def emit_code(builder: Any, test: Any, value: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", test, test.type(0.0)), value, value.type(0.0))

    return _get_result_type((test, value))(test, value), _create_lanewise_generator(emit_code)


# A minimax rational fit of tanh(v / 2) as v P(v²) / Q(v²), highest power first. It is within 1e-5
# everywhere, and stays just below 1 at the clamp so that a saturated unit keeps a slope of the right sign.
_CLAMP = 13.0
_NUMERATOR = (3.29025942e-08, 7.29568337e-05, 0.0154572802, 0.499998767)
_DENOMINATOR = (2.32350821e-06, 0.00133364416, 0.114245666, 1.0)


@intrinsic
def sigmoid(typing_context: Any, activation: Any) -> Any:
    """Return the bipolar sigmoid of a scalar or a vector."""

    def emit_code(builder: Any, value: Any) -> Any:
        def emit_polynomial(coefficients: tuple[float, ...], square: Any) -> Any:
            result = value.type(coefficients[0])
            for coefficient in coefficients[1:]:
                result = _emit_fma(builder, result, square, value.type(coefficient))
            return result

        ceiling = value.type(_CLAMP)
        value = _emit_maximum(builder, value, value.type(-_CLAMP))
        value = builder.select(builder.fcmp_ordered("<", ceiling, value), ceiling, value)
        square = builder.fmul(value, value)
        return builder.fdiv(
            builder.fmul(value, emit_polynomial(_NUMERATOR, square)), emit_polynomial(_DENOMINATOR, square)
        )

    return _get_result_type((activation,))(activation), _create_lanewise_generator(emit_code)


def _emit_add_halves(builder: Any, value: Any) -> Any:
    half = value.type.count // 2
    return builder.fadd(
        *(builder.shuffle_vector(value, value, _create_index_vector(range(start, start + half))) for start in (0, half))
    )


@intrinsic
def add_halves(typing_context: Any, vector: Any) -> Any:
    """The sum of a vector's two halves."""
    return Vector(vector.width // 2)(vector), _create_lanewise_generator(_emit_add_halves)


@intrinsic
def sum_lanes(typing_context: Any, vector: Any) -> Any:
    """The sum of a vector's lanes, added in a fixed order."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        while value.type.count > 1:
            value = _emit_add_halves(builder, value)
        return builder.extract_element(value, _INT(0))

    return types.float32(vector), emit_code


def _emit_address(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    """Emit the address given by the first two arguments: a contiguous array or a pointer, and a flat index."""
    base, value_type = values[0], signature.args[0]
    if isinstance(value_type, types.Array):
        base = context.make_array(value_type)(context, builder, base).data
    index = context.cast(builder, values[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(base, [index], inbounds=True), pointee.as_pointer())


@intrinsic
def store(typing_context: Any, memory: Any, index: Any, vector: Any) -> Any:
    """Write a vector at a flat index."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _emit_address(context, builder, signature, values, values[2].type), align=4)

    return types.void(memory, index, vector), emit_code


@intrinsic
def add_scaled(typing_context: Any, memory: Any, index: Any, vector: Any, factor: Any) -> Any:
    """Add vector * factor to the vector at a flat index, and return the new value."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = _emit_address(context, builder, signature, values, values[2].type)
        add = _create_lanewise_generator(
            lambda builder, *factors: _emit_fma(builder, *factors, builder.load(address, align=4))
        )
        result = add(context, builder, vector(vector, factor), values[2:])
        builder.store(result, address, align=4)
        return result

    return vector(memory, index, vector, factor), emit_code


@intrinsic
def accumulate_float64(typing_context: Any, memory: Any, index: Any, vector: Any) -> Any:
    """Add a vector to the float64 numbers at a flat index."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        doubles = ir.VectorType(ir.DoubleType(), vector.width)
        address = _emit_address(context, builder, signature, values, doubles)
        builder.store(builder.fadd(builder.load(address, align=8), builder.fpext(values[2], doubles)), address, align=8)

    return types.void(memory, index, vector), emit_code


@intrinsic
def prefetch(typing_context: Any, memory: Any, index: Any) -> Any:
    """Prefetch the cache line at a flat index."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = _emit_address(context, builder, signature, values, ir.IntType(8))
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, _INT(0), _INT(3), _INT(1)])

    return types.void(memory, index), emit_code


def define_vector_constructors(width: int) -> tuple[Any, Any]:
    """Return the intrinsics `load(memory, index)` and `splat(number)` for vectors of `width` lanes."""
    vector = Vector(width)

    @intrinsic
    def load(typing_context: Any, memory: Any, index: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.load(
                _emit_address(context, builder, signature, values, ir.VectorType(_FLOAT, width)), align=4
            )

        return vector(memory, index), emit_code

    @intrinsic
    def splat(typing_context: Any, number: Any) -> Any:
        return vector(number), _create_lanewise_generator(lambda builder, value: value)

    return load, splat


@intrinsic
def get_data_pointer(typing_context: Any, array: Any) -> Any:
    """A pointer to a contiguous array. Indexing it skips the test for a negative index."""

    def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit_code


def _define_pointer_cast(element: Any) -> Any:
    pointer = types.CPointer(element)

    @intrinsic
    def cast_address(typing_context: Any, address: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(pointer))

        return pointer(address), emit_code

    return cast_address


as_float_pointer = _define_pointer_cast(types.float32)
as_int_pointer = _define_pointer_cast(types.int32)
