"""The devices that run kernels. A device has memory, streams and launches, and knows no stage."""
