"""What runs kernels: a device's memory, its launches and their configuration."""
