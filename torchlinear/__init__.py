"""Log-linear classifiers, MEMMs and linear-chain CRFs for PyTorch.

Each name loads on first use, so importing the package costs nothing and the command line's help needs no torch.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if sys.platform == "linux":
    from torchlinear import forks

    os.register_at_fork(before=forks.close_thread_pool)

_HOMES = {
    "inference.beam": ["Beam"],
    "inference.chain": ["Chain"],
    "inference.layout": ["Layout"],
    "inference.spans": ["Span"],
    "kernels.backends": ["use_backend"],
    "models.base": ["count_weights", "parameter_groups"],
    "models.crf": ["CRF"],
    "models.encoders": ["JointLinear", "Sum"],
    "models.hmm": ["HMM"],
    "models.log_linear": ["LogLinear"],
    "models.memm": ["MEMM"],
    "models.naive_bayes": ["NaiveBayes"],
    "models.non_markov": ["NonMarkovCRF"],
    "models.softmax": ["Softmax"],
    "models.sparse": ["SparseFeatures", "SparseLinear", "count_pairs"],
    "pipeline.classifier": ["Classifier"],
    "pipeline.crfsuite": ["import_crfsuite"],
    "pipeline.entities": ["Entity", "find_entities"],
    "pipeline.loading": ["load"],
    "pipeline.selection": ["cross_validate", "search"],
    "pipeline.tagger": ["Tagger"],
    "text.documents.document": ["Document"],
    "text.features.gazetteer": ["Gazetteer"],
    "text.features.templates": ["Template"],
    "text.schemes": ["allowed_transitions"],
    "training.expectations": ["feature_expectations"],
    "training.result": ["Result"],
    "training.solvers.base": ["Solver", "Step"],
    "training.solvers.counting": ["Counting"],
    "training.solvers.gis": ["GIS"],
    "training.solvers.l2sgd": ["L2SGD"],
    "training.solvers.lbfgs": ["LBFGS"],
    "training.solvers.minibatch": ["MiniBatch"],
    "training.solvers.online": ["AROW", "PassiveAggressive", "Perceptron"],
    "training.trainer": ["Trainer"],
}

__all__ = [
    "AROW",
    "CRF",
    "GIS",
    "HMM",
    "L2SGD",
    "LBFGS",
    "MEMM",
    "Beam",
    "Chain",
    "Classifier",
    "Counting",
    "Document",
    "Entity",
    "Gazetteer",
    "JointLinear",
    "Layout",
    "LogLinear",
    "MiniBatch",
    "NaiveBayes",
    "NonMarkovCRF",
    "PassiveAggressive",
    "Perceptron",
    "Result",
    "Softmax",
    "Solver",
    "Span",
    "SparseFeatures",
    "SparseLinear",
    "Step",
    "Sum",
    "Tagger",
    "Template",
    "Trainer",
    "allowed_transitions",
    "count_pairs",
    "count_weights",
    "cross_validate",
    "datasets",
    "feature_expectations",
    "find_entities",
    "import_crfsuite",
    "load",
    "parameter_groups",
    "search",
    "use_backend",
]

if TYPE_CHECKING:
    from torchlinear import datasets
    from torchlinear.inference.beam import Beam
    from torchlinear.inference.chain import Chain
    from torchlinear.inference.layout import Layout
    from torchlinear.inference.spans import Span
    from torchlinear.kernels.backends import use_backend
    from torchlinear.models.base import count_weights, parameter_groups
    from torchlinear.models.crf import CRF
    from torchlinear.models.encoders import JointLinear, Sum
    from torchlinear.models.hmm import HMM
    from torchlinear.models.log_linear import LogLinear
    from torchlinear.models.memm import MEMM
    from torchlinear.models.naive_bayes import NaiveBayes
    from torchlinear.models.non_markov import NonMarkovCRF
    from torchlinear.models.softmax import Softmax
    from torchlinear.models.sparse import SparseFeatures, SparseLinear, count_pairs
    from torchlinear.pipeline.classifier import Classifier
    from torchlinear.pipeline.crfsuite import import_crfsuite
    from torchlinear.pipeline.entities import Entity, find_entities
    from torchlinear.pipeline.loading import load
    from torchlinear.pipeline.selection import cross_validate, search
    from torchlinear.pipeline.tagger import Tagger
    from torchlinear.text.documents.document import Document
    from torchlinear.text.features.gazetteer import Gazetteer
    from torchlinear.text.features.templates import Template
    from torchlinear.text.schemes import allowed_transitions
    from torchlinear.training.expectations import feature_expectations
    from torchlinear.training.result import Result
    from torchlinear.training.solvers.base import Solver, Step
    from torchlinear.training.solvers.counting import Counting
    from torchlinear.training.solvers.gis import GIS
    from torchlinear.training.solvers.l2sgd import L2SGD
    from torchlinear.training.solvers.lbfgs import LBFGS
    from torchlinear.training.solvers.minibatch import MiniBatch
    from torchlinear.training.solvers.online import AROW, PassiveAggressive, Perceptron
    from torchlinear.training.trainer import Trainer
else:

    def __getattr__(name: str) -> object:
        if name == "datasets":
            return importlib.import_module("torchlinear.datasets")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"torchlinear.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'torchlinear' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
