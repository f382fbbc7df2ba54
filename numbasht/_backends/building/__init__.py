"""How a kernel that is not in the disk cache gets compiled: by whom, when, and what the user is told."""
