"""Apply any call to a JAX, PyTorch or Dask array. Each library's module loads on first use."""
