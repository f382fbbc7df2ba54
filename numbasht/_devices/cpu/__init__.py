"""The CPU as a device: host memory, and teams of threads that share a kernel's tasks."""
