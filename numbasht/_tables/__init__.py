"""The index tables that drive the kernels, worked out in NumPy. `kernels/records.py` describes their use."""
