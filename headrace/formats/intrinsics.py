"""What compiled loops need of the processor. Importing this loads numba, which takes about half a second."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def _compile(function: Function, **options: bool) -> Function:
    try:
        return numba.njit(cache=True, nogil=True, **options)(function)  # type: ignore[no-any-return]
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(nogil=True, **options)(function)  # type: ignore[no-any-return]


def compiled(function: Function) -> Function:
    return _compile(function, _nrt=True)


def compiled_without_arrays(function: Function) -> Function:
    """For one that makes no array. It then counts no references to those it is given, which is much of a short call."""
    return _compile(function, _nrt=False)


def _loader(bits: int) -> Any:
    def load(_: Any, buffer: Any, at: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
            place = builder.bitcast(builder.gep(start, [arguments[1]]), ir.IntType(bits).as_pointer())
            return builder.zext(builder.load(place, align=1, typ=ir.IntType(bits)), ir.IntType(64))

        return numba.int64(buffer, numba.int64), generate

    return intrinsic(load)


# The unsigned little-endian number at any offset of an array of bytes. Nothing checks the bounds.
load_8, load_32, load_64 = _loader(8), _loader(32), _loader(64)


def _crc_instruction(_: Any, crc: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 2)
        return builder.call(builder.module.declare_intrinsic("llvm.x86.sse42.crc32.64.64", fnty=kind), arguments)

    return numba.int64(numba.int64, numba.int64), generate


def _crc_tables() -> Any:
    """Row n holds the CRC32C of each byte followed by n zero bytes."""
    tables = np.zeros((8, 256), np.int64)
    values = np.arange(256)
    for row in tables:
        for _ in range(8):
            values = values >> 1 ^ (values & 1) * 0x82F63B78
        row[:] = values
    return tables


_CRC_TABLES = _crc_tables()


def _crc_by_tables(crc: int, word: int) -> int:
    word, crc = word ^ crc, 0
    for place in range(8):
        crc ^= _CRC_TABLES[7 - place, word >> 8 * place & 0xFF]
    return crc


_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_crc_of_word = intrinsic(_crc_instruction) if "+sse4.2" in _FEATURES else compiled(_crc_by_tables)


@compiled
def crc32c(buffer: Any, start: int, stop: int) -> int:
    crc = 0xFFFFFFFF
    while start + 8 <= stop:
        crc = _crc_of_word(crc, load_64(buffer, start))
        start += 8
    for at in range(start, stop):
        crc = crc >> 8 ^ _CRC_TABLES[0, (crc ^ load_8(buffer, at)) & 0xFF]
    return crc ^ 0xFFFFFFFF
