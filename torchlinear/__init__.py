"""Log-linear classifiers, MEMMs and linear-chain CRFs for PyTorch.

Each name loads on first use, so importing the package costs nothing and the command line's help needs no torch.
"""

import os
import sys

import lazy_loader

__version__ = "0.2.0"

if sys.platform == "linux":
    from torchlinear import forks

    os.register_at_fork(before=forks.close_thread_pool)

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
