"""The compiler, which turns a kernel's Python into machine code for a CPU or a GPU, and keeps it on disk.

Every private name of Numba's that the package uses is in this folder.
"""
