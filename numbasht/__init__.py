"""Fast spherical harmonic transforms on NVIDIA GPUs and on CPUs."""

from numbasht import ducc0, grids, healpy, sampling, utils, wigner  # noqa: F401
from numbasht._cli import rehearsal as _rehearsal
from numbasht._cli.info import show_config
from numbasht._compiler import supply as _supply
from numbasht._frameworks.fitting.running import ConvergenceError, Solution
from numbasht._patching import patch
from numbasht._plan import Plan
from numbasht._runtime.plans import clear_cache
from numbasht._s2fft_aliases import (
    forward_jax,
    forward_numpy,
    generate_precomputes,
    generate_precomputes_jax,
    generate_precomputes_wigner,
    generate_precomputes_wigner_jax,
    generate_rotate_dls,
    inverse_jax,
    inverse_numpy,
)
from numbasht._s2fft_aliases.paths import base_transforms, precompute_transforms, recursions, transforms  # noqa: F401
from numbasht._threads import set_num_threads
from numbasht._transforms import forward, inverse
from numbasht._version import __version__
from numbasht.grids._evaluate import evaluate
from numbasht.grids._lens import lens
from numbasht.utils._coupling import coupling_matrix
from numbasht.utils.rotation import rotate_flms

_supply.on_cold_cache(_rehearsal.first_builds, _rehearsal.shows_a_cold_cache)

# Not `ducc0` or s2fft's other modules, which `import *` would put in the place of other packages' own.
__all__ = [
    "ConvergenceError",
    "Plan",
    "Solution",
    "__version__",
    "clear_cache",
    "coupling_matrix",
    "evaluate",
    "forward",
    "forward_jax",
    "forward_numpy",
    "generate_precomputes",
    "generate_precomputes_jax",
    "generate_precomputes_wigner",
    "generate_precomputes_wigner_jax",
    "generate_rotate_dls",
    "grids",
    "healpy",
    "inverse",
    "inverse_jax",
    "inverse_numpy",
    "lens",
    "patch",
    "rotate_flms",
    "sampling",
    "set_num_threads",
    "show_config",
    "utils",
    "wigner",
]
