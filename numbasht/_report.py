"""Where pickles of `numbasht.show_config` look for it."""

from numbasht._cli.info import show_config

__all__ = ["show_config"]
