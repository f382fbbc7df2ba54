"""Sample positions, array shapes and coefficient layouts, under s2fft's names."""

from numbasht.sampling import s2_samples, so3_samples

__all__ = ["s2_samples", "so3_samples"]
