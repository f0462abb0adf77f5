"""Numba intrinsics for explicit SIMD vectors of eight float64 values.

LLVM vectorises long loops automatically, but does not keep a tile of a small matrix in registers,
and the overhead of a BLAS call exceeds the time to factorise such a matrix.
"""

from collections.abc import Callable
from typing import Any, NewType, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from sensorpca.util.arrays import FloatArray

SIMD_WIDTH = 8
SimdVector = NewType("SimdVector", object)

_LLVM_VECTOR_TYPE = ir.VectorType(ir.DoubleType(), SIMD_WIDTH)


class _SimdVectorType(types.Type):  # type: ignore[misc]
    pass


_NUMBA_VECTOR_TYPE = _SimdVectorType("SimdVector")
extending.register_model(_SimdVectorType)(
    lambda manager, numba_type: extending.models.PrimitiveModel(
        manager, numba_type, _LLVM_VECTOR_TYPE
    )
)


def _emit_vector_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    numba_type = signature.args[0]
    matrix, row, column = arguments[:3]
    array = context.make_array(numba_type)(context, builder, matrix)
    element_pointer = cgutils.get_item_pointer(context, builder, numba_type, array, [row, column])
    return builder.bitcast(element_pointer, _LLVM_VECTOR_TYPE.as_pointer())


def _emit_broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_LLVM_VECTOR_TYPE(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), SIMD_WIDTH)(None))


def _emit_product(builder: Any, factor: Any, vector: Any) -> Any:
    return builder.fmul(_emit_broadcast(builder, factor), vector, flags=["contract"])


def _define_broadcast(_: Any, value: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _emit_broadcast(builder, *arguments)

    return _NUMBA_VECTOR_TYPE(types.float64), emit_code


def _define_load(_: Any, matrix: Any, row: Any, column: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, signature, arguments), align=8)

    return _NUMBA_VECTOR_TYPE(matrix, types.intp, types.intp), emit_code


def _define_store(_: Any, matrix: Any, row: Any, column: Any, vector: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[3], _emit_vector_pointer(context, builder, signature, arguments), align=8
        )

    return types.void(matrix, types.intp, types.intp, _NUMBA_VECTOR_TYPE), emit_code


def _define_scale(_: Any, factor: Any, vector: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return _emit_product(builder, *arguments)

    return _NUMBA_VECTOR_TYPE(types.float64, _NUMBA_VECTOR_TYPE), emit_code


def _define_multiply_subtract(_: Any, total: Any, factor: Any, vector: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fsub(
            arguments[0], _emit_product(builder, *arguments[1:]), flags=["contract"]
        )

    return _NUMBA_VECTOR_TYPE(_NUMBA_VECTOR_TYPE, types.float64, _NUMBA_VECTOR_TYPE), emit_code


def _define_add_square(_: Any, total: Any, vector: Any) -> Any:
    def emit_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fadd(arguments[0], builder.fmul(arguments[1], arguments[1]))

    return _NUMBA_VECTOR_TYPE(_NUMBA_VECTOR_TYPE, _NUMBA_VECTOR_TYPE), emit_code


# matrix[row, column : column + WIDTH], of a C-contiguous matrix. No bounds are checked.
load_vector = cast(Callable[[FloatArray, int, int], SimdVector], extending.intrinsic(_define_load))
store_vector = cast(
    Callable[[FloatArray, int, int, SimdVector], None], extending.intrinsic(_define_store)
)
broadcast = cast(Callable[[float], SimdVector], extending.intrinsic(_define_broadcast))
# factor × vector, total − factor × vector, and total + vector².
scale_vector = cast(Callable[[float, SimdVector], SimdVector], extending.intrinsic(_define_scale))
multiply_subtract = cast(
    Callable[[SimdVector, float, SimdVector], SimdVector],
    extending.intrinsic(_define_multiply_subtract),
)
add_square = cast(
    Callable[[SimdVector, SimdVector], SimdVector], extending.intrinsic(_define_add_square)
)
