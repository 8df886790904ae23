"""Numba compilation, kept on disk between jobs."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Any:
    """Compile on first call, without the GIL, so that Python threads run it in parallel."""
    jit = numba.njit(function, nogil=True, error_model="numpy")
    try:
        jit.enable_caching()
    except RuntimeError:
        # Neither the install nor the home folder is writable, as on many grid nodes: compile each time.
        return jit
    return jit
