"""What `CRF.training_log_` holds. Pickles of version 0.1.0 look for it here."""

from torchlinear.compat.pycrfsuite.training_log import LabelScore, TrainingLog

__all__ = ["LabelScore", "TrainingLog"]
