"""ducc0's transforms, with its keywords: ``from numbasht.ducc0 import sht``.

They take arrays in host memory and return NumPy's, in the input's precision. A call that ducc0 would serve
and numbasht cannot is a NotImplementedError. No refused call changes its output array.
"""

from numbasht.ducc0._rotation import rotate_alm
from numbasht.ducc0.sht import experimental
from numbasht.ducc0.sht.experimental import *  # noqa: F403

__all__ = ["rotate_alm"]
__all__ += experimental.__all__

# A pickle names a function's module, which must be a public one.
for _name in __all__:
    globals()[_name].__module__ = __name__
