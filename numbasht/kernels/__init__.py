"""The stages of the transforms, with their tables, kernels and launches. All of it is internal.

Each stage has a folder. Its `__init__.py` says what it computes and gives its launches, `tables.py` is NumPy,
`common.py` has the arguments and mathematics that both devices share, and `cpu.py` and `cuda.py` hold the
kernels with the code that launches them. A long `cuda.py` keeps the launches, and its kernel moves to files
named `cuda_*.py`.

The single files here hold shared arithmetic and *element kernels*. An element kernel is a function of one
point of a box of three dimensions, which `Backend.each` runs for every point on either device.
"""
