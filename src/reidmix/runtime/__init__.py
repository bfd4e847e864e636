"""Devices, precisions, CPU worker threads and CUDA graphs."""
