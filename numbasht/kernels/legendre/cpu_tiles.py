"""A small product of matrices whose sums stay in a CPU's vector registers: the inner loop of two stages."""

from collections.abc import Callable

from numbasht._compiler.language import Reals, advance, inline
from numbasht._compiler.simd import load_vector, multiply_add, store_vector

ROWS = 6
COLUMNS = 32


def tile_product(
    lanes: int, registers: int, row_stride: int, inner_stride: int, backwards: bool = False
) -> Callable[..., None]:
    """Make the product for a CPU with so many vector `registers`, of so many `lanes`.

    The strides are those of the left factor. Going `backwards`, the product adds the first terms last.
    """
    # A panel is the columns that are taken at once. Its sums fill up to three quarters of the registers.
    panel = min(lanes * registers // 8, COLUMNS)
    direction = -1 if backwards else 1

    @inline
    def accumulate(sums: Reals, left: Reals, right: Reals, count: int) -> None:
        """Add the product left[6, count] right[count, 32] to sums[6, 32]."""
        for column in range(0, COLUMNS, panel):
            at = advance(sums, column)
            s0, s1 = load_vector(at, 0, panel), load_vector(at, COLUMNS, panel)
            s2, s3 = load_vector(at, 2 * COLUMNS, panel), load_vector(at, 3 * COLUMNS, panel)
            s4, s5 = load_vector(at, 4 * COLUMNS, panel), load_vector(at, 5 * COLUMNS, panel)
            first = count - 1 if backwards else 0
            factors = advance(left, inner_stride * first)
            terms = advance(right, COLUMNS * first + column)
            for _ in range(count):
                row = load_vector(terms, 0, panel)
                s0 = multiply_add(factors[0], row, s0)
                s1 = multiply_add(factors[row_stride], row, s1)
                s2 = multiply_add(factors[2 * row_stride], row, s2)
                s3 = multiply_add(factors[3 * row_stride], row, s3)
                s4 = multiply_add(factors[4 * row_stride], row, s4)
                s5 = multiply_add(factors[5 * row_stride], row, s5)
                factors = advance(factors, direction * inner_stride)
                terms = advance(terms, direction * COLUMNS)
            store_vector(at, 0, s0)
            store_vector(at, COLUMNS, s1)
            store_vector(at, 2 * COLUMNS, s2)
            store_vector(at, 3 * COLUMNS, s3)
            store_vector(at, 4 * COLUMNS, s4)
            store_vector(at, 5 * COLUMNS, s5)

    return accumulate
