"""CUDA kernels. Importing them needs neither a GPU nor numba-cuda."""
