"""A SIMD vector type for Numba kernels, whose values stay in registers. LLVM splits a wide vector into native ones.

An `offset` counts elements from the start of a contiguous array, whatever its shape, and is not bounds-checked.
Numba's cache is invalidated only by a change to a kernel's own file, so touch the kernel files after editing this one.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model

LANE_INDEX = ir.IntType(32)


class Vector(types.Type):
    """The Numba type of `width` lanes of `dtype`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane_type, vector.width))


def has_avx2() -> bool:
    """Return whether Numba compiles for a CPU with AVX2."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return "+avx2" in features.split(",")


def _emit_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee_type: Any) -> Any:
    """Return a pointer to `pointee_type` for the array and the offset that are the first two `arguments`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), pointee_type.as_pointer())


def _emit_shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(LANE_INDEX, len(lanes))(list(lanes)))


@intrinsic(prefer_literal=True)
def load_vector(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Return `width` elements of `array` from `offset`. `width` is a compile-time constant."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type)
        return builder.load(_emit_element_pointer(context, builder, signature, arguments, vector_type), align=1)

    return Vector(array.dtype, width.literal_value)(array, types.intp, width), emit_code


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` to `array` at `offset`."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _emit_element_pointer(context, builder, signature, arguments, arguments[2].type)
        builder.store(arguments[2], pointer, align=1)

    return types.void(array, types.intp, vector), emit_code


@intrinsic(prefer_literal=True)
def broadcast_scalar(_: Any, value: Any, width: Any) -> Any:
    """Return `value` in each of `width` lanes. `width` is a compile-time constant."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.insert_element(ir.VectorType(arguments[0].type, 1)(None), arguments[0], LANE_INDEX(0))
        return _emit_shuffle(builder, vector, [0] * width.literal_value)

    return Vector(value, width.literal_value)(value, width), emit_code


@intrinsic(prefer_literal=True)
def broadcast_element(_: Any, array: Any, offset: Any, width: Any) -> Any:
    """Return the element of `array` at `offset` in each of `width` lanes. `width` is a compile-time constant."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lane_type = ir.VectorType(context.get_value_type(array.dtype), 1)
        element = builder.load(_emit_element_pointer(context, builder, signature, arguments, lane_type), align=1)
        return _emit_shuffle(builder, element, [0] * width.literal_value)

    return Vector(array.dtype, width.literal_value)(array, types.intp, width), emit_code


@intrinsic
def sum_lanes(_: Any, vector: Any) -> Any:
    """Return the sum of the lanes of the floating-point `vector`, whose width is a power of two."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        sums = arguments[0]
        while (half := sums.type.count // 2) > 0:
            halves = (_emit_shuffle(builder, sums, range(start, start + half)) for start in (0, half))
            sums = builder.fadd(*halves)
        return builder.extract_element(sums, LANE_INDEX(0))

    return vector.dtype(vector), emit_code


def _define_binary_operation(emit_operation: Callable[[Any, Any, Any, bool], Any]) -> Any:
    """Return an intrinsic of two vectors of one type, which calls `emit_operation(builder, a, b, is_float)`."""

    def resolve_types(_: Any, a: Any, b: Any) -> Any:
        def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit_operation(builder, arguments[0], arguments[1], isinstance(a.dtype, types.Float))

        return a(a, a), emit_code

    return intrinsic(resolve_types)


def _define_selection(comparison: str) -> Any:
    """Return an intrinsic that selects the lanes of `a` where `a` `comparison` `b`, and elsewhere those of `b`."""

    def emit_operation(builder: Any, a: Any, b: Any, is_float: bool) -> Any:
        compare = builder.fcmp_ordered if is_float else builder.icmp_signed
        return builder.select(compare(comparison, a, b), a, b)

    return _define_binary_operation(emit_operation)


def _overload_operator(function: Any, instruction: str) -> None:
    """Implement the operator `function` for vectors with the LLVM `instruction`, or its floating-point form."""

    def emit_operation(builder: Any, a: Any, b: Any, is_float: bool) -> Any:
        if is_float:
            return getattr(builder, f"f{instruction}")(a, b, flags=["contract"])
        return getattr(builder, instruction)(a, b)

    operation = _define_binary_operation(emit_operation)
    overload(function)(lambda a, b: (lambda a, b: operation(a, b)) if isinstance(a, Vector) else None)


def _emit_pair_products(builder: Any, a: Any, b: Any, _: bool) -> Any:
    width = a.type.count
    if width > 8:  # the instruction has eight lanes
        halves = (range(width // 2), range(width // 2, width))
        low, high = (
            _emit_pair_products(builder, _emit_shuffle(builder, a, lanes), _emit_shuffle(builder, b, lanes), False)
            for lanes in halves
        )
        return builder.shuffle_vector(low, high, ir.VectorType(LANE_INDEX, width)(list(range(width))))
    function_type = ir.FunctionType(a.type, [ir.VectorType(ir.IntType(16), 2 * width)] * 2)
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.x86.avx2.pmadd.wd")
    return builder.call(function, [builder.bitcast(vector, function_type.args[0]) for vector in (a, b)])


# Each returns the lane of its second argument where either is NaN.
select_maximum = _define_selection(">")
select_minimum = _define_selection("<")
# Each int32 lane holds two int16 values, and the result is the dot product of the two pairs. It requires AVX2.
multiply_int16_pairs = _define_binary_operation(_emit_pair_products)

_overload_operator(operator.add, "add")
_overload_operator(operator.mul, "mul")
_overload_operator(operator.and_, "and_")
