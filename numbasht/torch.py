"""Importing this registers numbasht's PyTorch operators, which a saved program needs before it is loaded."""

from numbasht._frameworks import format_1, torch  # noqa: F401

__all__: list[str] = []
