"""glibc malloc tuning. Only the CLI calls `mallopt`, because a library must not reconfigure its host process."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def disable_malloc_trimming() -> Iterator[None]:
    """Temporarily make glibc retain freed blocks. By default it unmaps each large activation, and the resulting page
    faults take a sixth of a training step on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None), -1, -3, -4  # from malloc.h
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, -1)
    try:
        yield
    finally:  # restore the values at which glibc's dynamic thresholds converge
        libc.mallopt(mmap_max, 2**16)
        libc.mallopt(mmap_threshold, 2**25)
        libc.mallopt(trim_threshold, 2**26)
        libc.malloc_trim(0)
