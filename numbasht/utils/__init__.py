"""Quadrature weights and random signals, under s2fft's names."""

from numbasht.utils import quadrature, signal_generator

__all__ = ["quadrature", "signal_generator"]
