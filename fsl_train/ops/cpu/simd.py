"""Micro-kernels in explicit LLVM vector instructions, since the compiler does not keep their accumulators in registers.

They operate on addresses of fp32 arrays. Numba's cache is invalidated only by a change to a kernel's own file, so after
editing this file, touch those that import it.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from fsl_train.ops.cpu.constants import FLOAT_BYTES, GEMM_ROWS, PADDED_PATCH_SIZE, VECTOR_WIDTH

VECTOR_TYPE = ir.VectorType(ir.FloatType(), VECTOR_WIDTH)


def _emit_pointer(builder: Any, address: Any, offset: Any, pointee_type: Any = VECTOR_TYPE) -> Any:
    return builder.inttoptr(builder.add(address, offset), pointee_type.as_pointer())


def _emit_vector_load(builder: Any, address: Any, offset: Any) -> Any:
    return builder.load(_emit_pointer(builder, address, offset), align=FLOAT_BYTES)


def _emit_multiply_add(builder: Any, a: Any, b: Any, addend: Any) -> Any:
    return builder.fadd(builder.fmul(a, b, flags=["contract"]), addend, flags=["contract"])


def _emit_broadcast(builder: Any, address: Any, offset: Any) -> Any:
    value = builder.load(_emit_pointer(builder, address, offset, ir.FloatType()))
    vector = builder.insert_element(VECTOR_TYPE(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), VECTOR_WIDTH)(None))


def _create_constant_vector(value: float) -> Any:
    return VECTOR_TYPE([value] * VECTOR_WIDTH)


def make_transform(matrix: np.ndarray) -> Any:
    """Return an intrinsic `(sources, targets, length)` that sets targets[i] to the sum of `matrix`[i, j] * sources[j].

    `sources` and `targets` are tuples of addresses, each of `length` contiguous values.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sources = cgutils.unpack_tuple(builder, arguments[0])
        targets = cgutils.unpack_tuple(builder, arguments[1])
        length = arguments[2]
        index_type = length.type
        with cgutils.for_range_slice(builder, index_type(0), length, index_type(VECTOR_WIDTH)) as (index, _):
            offset = builder.mul(index, index_type(FLOAT_BYTES))
            values = [_emit_vector_load(builder, source, offset) for source in sources]
            for weights, target in zip(matrix, targets, strict=False):
                total = _create_constant_vector(-0.0)
                for column in np.flatnonzero(weights):
                    weight = _create_constant_vector(float(weights[column]))
                    total = _emit_multiply_add(builder, values[column], weight, total)
                builder.store(total, _emit_pointer(builder, target, offset), align=FLOAT_BYTES)

    return intrinsic(lambda _, sources, targets, length: (types.void(sources, targets, types.intp), emit_code))


@intrinsic
def gemm_microkernel(_: Any, a: Any, b: Any, output: Any, depth: Any, accumulate: Any) -> Any:
    """Set `output` to `a` [GEMM_ROWS, `depth`] @ `b` [`depth`, VECTOR_WIDTH], or add that to it if `accumulate`.

    `a` is (address, row stride, column stride). `b` and `output` are (address, row stride). Strides are in bytes.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, a_row_stride, a_column_stride = cgutils.unpack_tuple(builder, arguments[0])
        b, b_row_stride = cgutils.unpack_tuple(builder, arguments[1])
        output, output_row_stride = cgutils.unpack_tuple(builder, arguments[2])
        depth, accumulate = arguments[3:]
        rows = [a.type(row) for row in range(GEMM_ROWS)]
        targets = [_emit_pointer(builder, output, builder.mul(row, output_row_stride)) for row in rows]
        accumulators = [cgutils.alloca_once_value(builder, _create_constant_vector(0.0)) for _ in rows]
        with builder.if_then(accumulate):
            for accumulator, target in zip(accumulators, targets, strict=True):
                builder.store(builder.load(target, align=FLOAT_BYTES), accumulator)
        a_rows = [builder.add(a, builder.mul(row, a_row_stride)) for row in rows]
        with cgutils.for_range(builder, depth) as loop:
            b_vector = _emit_vector_load(builder, b, builder.mul(loop.index, b_row_stride))
            for accumulator, a_row in zip(accumulators, a_rows, strict=True):
                a_vector = _emit_broadcast(builder, a_row, builder.mul(loop.index, a_column_stride))
                builder.store(_emit_multiply_add(builder, a_vector, b_vector, builder.load(accumulator)), accumulator)
        for accumulator, target in zip(accumulators, targets, strict=True):
            builder.store(builder.load(accumulator), target, align=FLOAT_BYTES)

    return types.void(a, b, output, types.intp, types.boolean), emit_code


@intrinsic
def sum_weighted_patches(_: Any, values: Any, offsets: Any, weights: Any, stride: Any, count: Any, output: Any) -> Any:
    """Set `output` to the sum over i < `count` of `weights[i]` * (the PADDED_PATCH_SIZE `values` at `offsets[i]`).

    `values`, `offsets`, `weights` and `output` are addresses. The offsets are int32, in bytes. `stride` is the distance
    in bytes between consecutive offsets, and between consecutive weights.
    """

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, offsets, weights, stride, count, output = arguments
        vector_offsets = [values.type(index * FLOAT_BYTES) for index in range(0, PADDED_PATCH_SIZE, VECTOR_WIDTH)]
        accumulators = [cgutils.alloca_once_value(builder, _create_constant_vector(0.0)) for _ in vector_offsets]
        with cgutils.for_range(builder, count) as loop:
            element_offset = builder.mul(loop.index, stride)
            patch_offset = builder.load(_emit_pointer(builder, offsets, element_offset, ir.IntType(32)))
            patch = builder.add(values, builder.sext(patch_offset, values.type))
            weight = _emit_broadcast(builder, weights, element_offset)
            for accumulator, vector_offset in zip(accumulators, vector_offsets, strict=True):
                vector = _emit_vector_load(builder, patch, vector_offset)
                builder.store(_emit_multiply_add(builder, weight, vector, builder.load(accumulator)), accumulator)
        for accumulator, vector_offset in zip(accumulators, vector_offsets, strict=True):
            builder.store(builder.load(accumulator), _emit_pointer(builder, output, vector_offset), align=FLOAT_BYTES)

    return types.void(*[types.intp] * 6), emit_code


@njit(inline="always")
def get_address(array: Any) -> Any:
    """Return the address of the first element of `array`."""
    return np.int64(array.ctypes.data)
