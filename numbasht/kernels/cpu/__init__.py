"""CPU kernels: explicit vectors, run by a pool of threads."""
