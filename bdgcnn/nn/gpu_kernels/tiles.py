"""What the kernels share: finding a tile's points, and reading, writing and multiplying their columns."""

import triton
import triton.language as tl

#: Points in a tile, and columns that are multiplied at a time.
TILE = tl.constexpr(32)
STRIP = tl.constexpr(32)


@triton.jit
def tile_of(tile: int, ptr: tl.tensor, clouds: int) -> tuple[tl.tensor, tl.tensor]:
    """The points of that `tile`, and whether each exists among the `clouds` that `ptr` bounds.

    The last point stands in for those that do not, so that reading needs no mask.
    """
    points, count = tile * TILE + tl.arange(0, TILE), tl.load(ptr + clouds)
    return tl.minimum(points, count - 1), points < count


@triton.jit
def is_spare(tile: int, ptr: tl.tensor, clouds: int) -> tl.tensor:
    """Whether that `tile` lies past the last of the `clouds` that `ptr` bounds."""
    return tile * TILE >= tl.load(ptr + clouds)


@triton.jit
def read(rows: tl.tensor, width: int, PADDED: tl.constexpr) -> tl.tensor:
    """[tile, `PADDED`]: the `width` values from each of the addresses `rows`, and then zeros."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + columns, columns < width, 0)


@triton.jit
def write(rows: tl.tensor, exists: tl.tensor, width: int, values: tl.tensor) -> None:
    """Store the first `width` columns of `values` at those of the addresses `rows` whose point `exists`."""
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(rows[:, None] + columns, values, exists[:, None] & (columns < width))


@triton.jit
def matrix(
    weights: tl.tensor,
    inputs: int,
    outputs: int,
    down: int,
    across: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[`ROWS`, `COLUMNS`]: `weights[inputs, outputs]`, with the strides `down` and `across`, among zeros."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    return tl.load(weights + rows * down + columns * across, (rows < inputs) & (columns < outputs), 0)


@triton.jit
def product(
    rows: tl.tensor,
    weights: tl.tensor,
    inputs: int,
    outputs: int,
    down: int,
    across: int,
    PADDED: tl.constexpr,
) -> tl.tensor:
    """[tile, `PADDED`]: the values at `rows` times a `matrix`, in true float32.

    `weights`, `inputs`, `outputs`, `down` and `across` are as there.
    """
    total = tl.zeros([TILE, PADDED], tl.float32)
    for first in range(0, inputs, STRIP):
        part = matrix(weights + first * down, inputs - first, outputs, down, across, STRIP, PADDED)
        total = tl.dot(read(rows + first, inputs - first, STRIP), part, total, input_precision="ieee")
    return total


@triton.jit
def bias(weights: tl.tensor, width: int, PADDED: tl.constexpr) -> tl.tensor:
    """[1, `PADDED`]: the `width` values at `weights`, and then zeros."""
    columns = tl.arange(0, PADDED)[None, :]
    return tl.load(weights + columns, columns < width, 0)
