"""The Numba kernels. Internal: anything here may change in any release.

Modules in this folder hold the maths that both devices need, as plain functions. `cpu/` and `cuda/`
hold the stages that each device runs its own way, and its compiler.
"""
