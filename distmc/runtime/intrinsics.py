"""SIMD vector types for Numba kernels, with their operators, and helpers that emit LLVM IR.

`runtime/simd.py` and `ops/cpu/simd.py` build on this module, each with its own vector width.
"""

import operator
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

INT32 = ir.IntType(32)
_INLINE_OVERLOAD = {"jit_options": {"forceinline": True, "no_cfunc_wrapper": True}, "strict": False}


class VectorType(types.Type):
    """The Numba type of a float32 or int32 vector of `width` lanes."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"{dtype}x{width}")

    @property
    def llvm_type(self) -> ir.VectorType:
        return ir.VectorType(ir.FloatType() if self.dtype == types.float32 else INT32, self.width)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm_type)


class ArrayValue(NamedTuple):
    """An array argument of an intrinsic: its Numba type, and the struct of its LLVM values."""

    numba_type: Any
    struct: Any

    def emit_address(self, builder: Any, index: Any, dtype: Any) -> Any:
        """Return a pointer to flat `index`; raise `TypeError` unless the array has `dtype`."""
        if (self.numba_type.dtype, self.numba_type.layout) != (dtype, "C"):
            raise TypeError(f"expected a C-contiguous array of {dtype}, got {self.numba_type}")
        return builder.gep(self.struct.data, [index])


def define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit_ir(builder, *arguments)` into a Numba intrinsic.

    `signature` is a Numba signature, or a function that derives one from the argument types.
    Kernels call the intrinsic without `builder`. `emit_ir` receives arrays as `ArrayValue`s, and
    the rest as LLVM values.
    """

    def create_intrinsic(emit_ir: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, resolved: Any, values: Any) -> Any:
            arguments = []
            for numba_type, value in zip(resolved.args, values, strict=True):
                if isinstance(numba_type, types.Array):
                    struct = context.make_array(numba_type)(context, builder, value)
                    value = ArrayValue(numba_type, struct)
                arguments.append(value)
            return emit_ir(builder, *arguments)

        @wraps(emit_ir)
        def resolve_types(typing_context: Any, *argument_types: Any) -> Any:
            return signature(*argument_types) if callable(signature) else signature, generate_code

        return intrinsic(resolve_types)

    return create_intrinsic


def define_binary_op(emit_ir: Callable[[Any, Any, Any], Any]) -> Any:
    """Like `define_intrinsic`, for an elementwise operation that broadcasts a scalar operand."""

    def resolve_signature(left: Any, right: Any) -> Any:
        vector = left if isinstance(left, VectorType) else right
        return vector(*(t if t == vector else vector.dtype for t in (left, right)))

    @define_intrinsic(resolve_signature)
    def apply_op(builder: Any, left: Any, right: Any) -> Any:
        if not isinstance(left.type, ir.VectorType):
            left = emit_broadcast(builder, left, right.type.count)
        if not isinstance(right.type, ir.VectorType):
            right = emit_broadcast(builder, right, left.type.count)
        return emit_ir(builder, left, right)

    return apply_op


def emit_broadcast(builder: Any, scalar: Any, width: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, width)(None), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, width)(None))


def emit_prefix_mask(builder: Any, count: Any, width: int) -> Any:
    """Return a mask of `width` lanes, of which the first `count` are set."""
    counts = emit_broadcast(builder, builder.trunc(count, INT32), width)
    return builder.icmp_signed("<", counts.type(list(range(width))), counts)


def emit_masked_load(builder: Any, address: Any, mask: Any, llvm_type: ir.VectorType) -> Any:
    """Load the lanes in `mask` of the vector at `address`, and set the other lanes to zero."""
    name = f"masked.load.v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    pointer = builder.bitcast(address, llvm_type.as_pointer())
    return emit_llvm_call(builder, name, llvm_type, pointer, INT32(4), mask, llvm_type(None))


def emit_llvm_call(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    """Call the intrinsic `llvm.{name}` on `values`."""
    signature = ir.FunctionType(result_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, values)


@define_intrinsic(types.int64(types.boolean, types.int64, types.int64))
def select_branchless(builder: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    """Select an integer by conditional move; in a loop, LLVM would otherwise emit a branch."""
    selected = builder.select(condition, if_true, if_false)
    selected.set_metadata("unpredictable", builder.module.add_metadata([]))
    return selected


def _overload_operators(instruction: str, *operators: Callable[..., Any]) -> None:
    """Implement `operators` on vectors by the LLVM `instruction`, or by its float variant."""

    @define_binary_op
    def apply_op(builder: Any, left: Any, right: Any) -> Any:
        if left.type.element == INT32:
            return getattr(builder, instruction)(left, right)
        return getattr(builder, f"f{instruction}")(left, right, flags=["contract"])

    def select_implementation(left: Any, right: Any) -> Any:
        has_vector = isinstance(left, VectorType) or isinstance(right, VectorType)
        return (lambda left, right: apply_op(left, right)) if has_vector else None

    for function in operators:
        overload(function, **_INLINE_OVERLOAD)(select_implementation)


_overload_operators("add", operator.add, operator.iadd)
_overload_operators("sub", operator.sub, operator.isub)
_overload_operators("mul", operator.mul)
_overload_operators("div", operator.truediv)


@define_intrinsic(lambda vector, lane: vector.dtype(vector, types.intp))
def _get_lane(builder: Any, vector: Any, lane: Any) -> Any:
    return builder.extract_element(vector, lane)


@overload(operator.getitem, **_INLINE_OVERLOAD)
def _overload_getitem(vector: Any, lane: Any) -> Any:
    is_vector = isinstance(vector, VectorType)
    return (lambda vector, lane: _get_lane(vector, lane)) if is_vector else None
