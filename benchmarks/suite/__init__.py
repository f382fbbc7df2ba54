"""The asv benchmarks. The scripts in the folder above share `cases` and `peers` with them."""
