"""A small product of matrices, with its sums in a CPU's vector registers."""

from collections.abc import Callable

from numbasht._compiler.language import Reals, advance, inline
from numbasht._compiler.simd import load_vector, multiply_add, store_vector

ROWS, COLUMNS = 6, 32


def tile_product(
    lanes: int, registers: int, row_stride: int, inner_stride: int, backwards: bool = False
) -> Callable[..., None]:
    """The strides are those of the left factor. Going `backwards`, it adds the first terms last."""
    # Columns at once: with 6 rows, the sums fill up to three quarters of the registers.
    panel = min(lanes * registers // 8, COLUMNS)
    travel = -1 if backwards else 1

    @inline
    def accumulate(sums: Reals, left: Reals, right: Reals, count: int) -> None:
        """sums[6, 32] += left[6, count] right[count, 32]."""
        for column in range(0, COLUMNS, panel):
            at = advance(sums, column)
            s0, s1 = load_vector(at, 0, panel), load_vector(at, COLUMNS, panel)
            s2, s3 = load_vector(at, 2 * COLUMNS, panel), load_vector(at, 3 * COLUMNS, panel)
            s4, s5 = load_vector(at, 4 * COLUMNS, panel), load_vector(at, 5 * COLUMNS, panel)
            first = count - 1 if backwards else 0
            own, terms = advance(left, inner_stride * first), advance(right, COLUMNS * first + column)
            for _ in range(count):
                row = load_vector(terms, 0, panel)
                s0, s1 = multiply_add(own[0], row, s0), multiply_add(own[row_stride], row, s1)
                s2 = multiply_add(own[2 * row_stride], row, s2)
                s3 = multiply_add(own[3 * row_stride], row, s3)
                s4 = multiply_add(own[4 * row_stride], row, s4)
                s5 = multiply_add(own[5 * row_stride], row, s5)
                own, terms = advance(own, travel * inner_stride), advance(terms, travel * COLUMNS)
            store_vector(at, 0, s0)
            store_vector(at, COLUMNS, s1)
            store_vector(at, 2 * COLUMNS, s2)
            store_vector(at, 3 * COLUMNS, s3)
            store_vector(at, 4 * COLUMNS, s4)
            store_vector(at, 5 * COLUMNS, s5)

    return accumulate
