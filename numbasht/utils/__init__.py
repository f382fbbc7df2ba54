"""Quadrature weights, random signals and rotation, under s2fft's names."""

from numbasht.utils import quadrature, rotation, signal_generator

__all__ = ["quadrature", "rotation", "signal_generator"]
