"""Keep forked workers from hanging.

On Linux torch computes on a pool of GNU OpenMP threads. A forked child inherits the pool without its threads, and waits
for them for ever. So the pool is closed before each fork. Parent and child each start a new one when they need it.
"""

import ctypes
import sys

_SOFT_PAUSE = 1  # omp_pause_soft, which keeps settings such as the number of threads


def close_thread_pool() -> None:
    """End the idle OpenMP threads that torch keeps for the calling thread."""
    core = sys.modules.get("torch._C")
    if core is not None and (pause := getattr(ctypes.CDLL(core.__file__), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)
