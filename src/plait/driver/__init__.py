"""NVRTC and the CUDA driver. The CUDA packages are imported at their first use, never with Plait."""
