"""The other names under which s2fft scripts call the transforms and make their tables.

The input, not the function's name, decides which library's array comes back.
"""

from __future__ import annotations

from typing import Any

from numbasht._checks import Unsupported
from numbasht._transforms import forward, inverse


def forward_numpy(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `forward` with ``method="cpu"``."""
    return forward(f, L, spin, nside, sampling, "numpy", reality, L_lower=L_lower)


def inverse_numpy(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    L_lower: int = 0,
) -> Any:
    """Call `inverse` with ``method="cpu"``."""
    return inverse(flm, L, spin, nside, sampling, "numpy", reality, L_lower=L_lower)


def forward_jax(
    f: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    use_healpix_custom_primitive: bool = False,
) -> Any:
    """Call `forward` with ``method="auto"``."""
    return forward(f, L, spin, nside, sampling, "jax", reality, L_lower=L_lower)


def inverse_jax(
    flm: Any,
    L: int,
    spin: int = 0,
    nside: int | None = None,
    sampling: str = "mw",
    reality: bool = False,
    precomps: Any = None,
    spmd: bool = False,
    L_lower: int = 0,
    use_healpix_custom_primitive: bool = False,
) -> Any:
    """Call `inverse` with ``method="auto"``."""
    return inverse(flm, L, spin, nside, sampling, "jax", reality, L_lower=L_lower)


def generate_precomputes(*args: Any, **kwargs: Any) -> None:
    """Return None, because numbasht builds and caches its tables on first use."""
    refuse_table("betas", kwargs.get("betas"))


def refuse_table(name: str, table: Any) -> None:
    """Refuse one of s2fft's tables whose values decide the result, since numbasht would not read them."""
    if table is not None:
        raise Unsupported(
            f"{name} must be None, as numbasht does not read its values; got {type(table).__name__}. "
            "To transform with values of your own, use s2fft itself"
        )


generate_precomputes_jax = generate_precomputes
generate_precomputes_wigner = generate_precomputes
generate_precomputes_wigner_jax = generate_precomputes
generate_rotate_dls = generate_precomputes
