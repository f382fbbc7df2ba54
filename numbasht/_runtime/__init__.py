"""The way from a call and its arrays to running kernels.

`apply.py` is the entry. It chooses a device (`selection.py`), finds the tables (`plans.py`), describes the
arrays (`inputs.py`, `results.py`), and has `program.py` bind the launches once and replay them.
"""
