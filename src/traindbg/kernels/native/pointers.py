"""What numba's Python lacks for work on raw memory. Addresses are plain integers."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def view_as(target: Any) -> Any:
    """A function that takes an address as `target`, a record or pointer type."""

    @intrinsic
    def view(_typing: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(target))

        return target(types.int64), emit

    return view


def reinterpret(source: Any, target: Any) -> Any:
    """A function that gives the `target` with the same bits as a `source`."""

    @intrinsic
    def cast(_typing: Any, value: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            return builder.bitcast(args[0], context.get_value_type(target))

        return target(source), emit

    return cast


def stack_space(size: int) -> Any:
    """A function that gives the address of `size` bytes, which last until its caller returns."""

    @intrinsic
    def allocate(_typing: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
            return builder.ptrtoint(cgutils.alloca_once(builder, _WORD, size=(size + 7) // 8), _WORD)

        return types.int64(), emit

    return allocate


def c_caller(result: Any, *parameters: Any) -> Any:
    """A function that calls a C function of this signature, given its address and a tuple of arguments."""

    @intrinsic
    def call(_typing: Any, address: Any, arguments: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            returned = ir.VoidType() if result == types.void else context.get_value_type(result)
            prototype = ir.FunctionType(returned, [context.get_value_type(each) for each in parameters])
            given = zip(cgutils.unpack_tuple(builder, args[1]), arguments, parameters, strict=True)
            values = [context.cast(builder, *each) for each in given]
            value = builder.call(builder.inttoptr(args[0], prototype.as_pointer()), values)
            return context.get_dummy_value() if result == types.void else value

        return result(types.int64, arguments), emit

    return call
