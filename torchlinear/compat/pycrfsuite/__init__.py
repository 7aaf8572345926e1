"""A drop-in for python-crfsuite: `from torchlinear.compat import pycrfsuite`. Only `Trainer.train` imports torch."""

from torchlinear.compat.pycrfsuite.items import ItemSequence
from torchlinear.compat.pycrfsuite.tagger import Tagger
from torchlinear.compat.pycrfsuite.trainer import BaseTrainer, CRFSuiteError, Trainer

CRFSUITE_VERSION = "0.12.2"  # The version whose files and parameters these are.

__all__ = ["CRFSUITE_VERSION", "BaseTrainer", "CRFSuiteError", "ItemSequence", "Tagger", "Trainer"]
