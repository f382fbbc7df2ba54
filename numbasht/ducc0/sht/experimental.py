"""ducc0's older path to the functions of `numbasht.ducc0.sht`, which most packages still use."""

from numbasht.ducc0._general import adjoint_synthesis_general, synthesis_general
from numbasht.ducc0._rectangular import (
    adjoint_analysis_2d,
    adjoint_synthesis_2d,
    analysis_2d,
    get_gridweights,
    synthesis_2d,
)
from numbasht.ducc0._rings import adjoint_synthesis, synthesis

__all__ = [
    "adjoint_analysis_2d",
    "adjoint_synthesis",
    "adjoint_synthesis_2d",
    "adjoint_synthesis_general",
    "analysis_2d",
    "get_gridweights",
    "synthesis",
    "synthesis_2d",
    "synthesis_general",
]
