"""Numba compilation, kept on disk between jobs.

Numba files a function's machine code under the function's name, and checks it against that function's own
source file alone. So each function here gets a name that also stands for everything else that its code
depends on: the source files around it, the processor, and the types of its arguments.
"""

import functools
import hashlib
import inspect
import types
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba
import numpy as np

from bdgcnn.hashing import source_digest

# Without the GIL, so that Python threads run a kernel in parallel.
_OPTIONS = {"nogil": True, "error_model": "numpy"}


_source_digest = functools.cache(source_digest)


@functools.cache
def _processor() -> str:
    host = llvmlite.binding.get_host_cpu_name(), llvmlite.binding.get_host_cpu_features().flatten()
    return str([*host, numba.config.CPU_NAME, numba.config.CPU_FEATURES])


def _kind_of(value: Any) -> Any:
    """All that Numba's type of a value depends on. `numba.typeof` takes ten times as long."""
    if isinstance(value, np.ndarray):
        flags = value.flags
        return value.dtype, value.ndim, flags.c_contiguous, flags.f_contiguous, flags.writeable, flags.aligned
    return type(value)


class Kernel:
    """A `function` that is compiled on its first call. Other kernels can call it too.

    It may use the functions and constants of its own subpackage, such as `bdgcnn.nn`, and of no other.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._by_kinds: dict[tuple[Any, ...], Any] = {}
        # Inside another kernel it is stored as a part of that one.
        self._inside_kernels = numba.njit(function, **_OPTIONS)
        self._numba_type_ = numba.typeof(self._inside_kernels)

    def __call__(self, *arguments: Any) -> Any:
        kinds = tuple(map(_kind_of, arguments))
        if kinds not in self._by_kinds:
            self._by_kinds[kinds] = self._stored_for(arguments)
        return self._by_kinds[kinds](*arguments)

    def _stored_for(self, arguments: tuple[Any, ...]) -> Any:
        """A version with cache files of its own, so that jobs which compile at once write the same code."""
        function = self._function
        levels_below_subpackage = max(0, function.__module__.count(".") - 2)
        subpackage = Path(inspect.getfile(function)).parents[levels_below_subpackage]
        signature = [numba.typeof(argument) for argument in arguments]
        facts = [_source_digest(subpackage), _OPTIONS, numba.__version__, _processor(), signature]
        renamed = types.FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
        )
        renamed.__qualname__ += "_" + hashlib.sha256(str(facts).encode()).hexdigest()[:24]
        # If neither the install nor the home folder is writable, as on many grid nodes, compile each time.
        with suppress(RuntimeError):
            return numba.njit(renamed, cache=True, **_OPTIONS)
        return self._inside_kernels


def compiled(function: Callable[..., Any]) -> Any:
    """Make a `Kernel` of a `function` that Numba can compile without Python objects."""
    return Kernel(function)
