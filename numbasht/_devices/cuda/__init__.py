"""An NVIDIA GPU as a device, through the CUDA driver."""
