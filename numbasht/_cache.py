"""Where pickles of `numbasht.clear_cache` look for it."""

from numbasht._runtime.plans import clear_cache

__all__ = ["clear_cache"]
