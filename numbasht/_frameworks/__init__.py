"""Apply any described operator to a JAX, PyTorch or Dask array. Each module loads on first use."""
