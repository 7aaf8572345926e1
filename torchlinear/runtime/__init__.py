"""Prediction, from the user's input to the answer. Nothing here imports torch.

`Tagger` and `Classifier` predict with this code. `load` opens a feature-based model where there is no torch.
"""

from torchlinear.runtime.loading import load

__all__ = ["load"]
