"""Training as CRFsuite does, for both drop-ins.

`parameters` go by the names of sklearn-crfsuite's arguments. One that is absent or None takes CRFsuite's default.
"""

import math
import signal
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

from torchlinear.compat.pycrfsuite.algorithms import trainer_options
from torchlinear.compat.pycrfsuite.items import items_of
from torchlinear.compat.pycrfsuite.training_log import HeldOut, LoggedSolver, TrainingLog
from torchlinear.models.sparse import SparseLinear
from torchlinear.pipeline.tagger import Tagger
from torchlinear.runtime.tagging import Sentences
from torchlinear.text.errors import naming_data
from torchlinear.text.features import Dicts
from torchlinear.text.streams import Examples, check_list
from torchlinear.training.trainer import Trainer

Labels = Iterable[Sequence[str]]


def new_tagger(parameters: Mapping[str, Any], device: str = "cpu") -> Tagger:
    """An untrained tagger that has the weights that CRFsuite would have."""
    least = 0.0 if parameters.get("min_freq") is None else parameters["min_freq"]
    if not isinstance(least, Real | float) or not least < math.inf:
        raise ValueError(f"min_freq must be a number, or -math.inf to keep every pair, got {least!r}")
    return Tagger(
        "crf",
        features=Dicts(normalize=False),
        pairs="all" if parameters.get("all_possible_states") else "seen",
        transition_pairs="all" if parameters.get("all_possible_transitions") else "seen",
        min_pair_count=None if least == -math.inf else float(least),
        min_count=1,
        boundaries=False,
        constraints=False,
        device=device,
    )


def train(
    tagger: Tagger,
    X: Sentences,
    y: Labels,
    parameters: Mapping[str, Any],
    log: TrainingLog,
    *,
    dev: tuple[Sentences, Labels] | None = None,
    weights: Iterable[float] | None = None,
    min_freq_name: str = "min_freq",
) -> None:
    """Train the tagger, from its present weights if it has any. `dev` is only scored into the log."""
    options, held_out = trainer_options(parameters), None if dev is None else _held_out(*dev, log)
    epsilon = 1e-5 if parameters.get("epsilon") is None else parameters["epsilon"]
    options["solver"] = LoggedSolver(options["solver"], log, epsilon=epsilon, held_out=held_out is not None)
    trainer = Trainer(**options, run_dir=None, progress=False, distributed=False)
    log._write("start", "Feature generation")
    tagger.fit(sequences(X), y, trainer=trainer, dev=held_out, weights=weights, warm_start=True)
    log._write_end()
    if parameters.get("min_freq") is None:
        _warn_of_dropped_attributes(tagger, min_freq_name)


def raise_signal(tagger: Tagger) -> None:
    """Pass on the Ctrl-C or SIGTERM that stopped the training, if one did."""
    if tagger.result is not None and tagger.result.signal is not None:
        signal.raise_signal(tagger.result.signal)


def sequences(X: Sentences) -> Iterable[Any]:
    """The sequences, as a `Tagger` takes them."""
    check_list("X", X, "a list of sequences, each a list of feature dicts")
    return map(items_of, X)


def _held_out(X: Sentences, y: Labels, log: TrainingLog) -> HeldOut:
    with naming_data("X_dev and y_dev"):
        examples = list(Examples(sequences(X), y, sequences=True))
    if not any(example.label for example in examples):
        raise ValueError("X_dev has no tokens; leave it out to train without held-out data")
    return HeldOut([example.input for example in examples], [example.label for example in examples], log)


def _warn_of_dropped_attributes(tagger: Tagger, min_freq_name: str) -> None:
    """CRFsuite's default gives no weight to a pair whose values sum to less than 0, and says nothing."""
    linear, featurizer = tagger.model.encoder, tagger.parts.featurizer
    if not isinstance(linear, SparseLinear) or linear.pair_offsets is None or featurizer is None:
        return
    if len(dropped := (linear.pair_offsets.diff() == 0).nonzero().flatten()):
        warnings.warn(
            f"{len(dropped):,} of {linear.num_attributes:,} attributes, such as "
            f"{featurizer.names([int(dropped[0])])[0]!r}, got no weight because their values sum to less than 0, as in "
            f"CRFsuite; for signed values such as embeddings, pass {min_freq_name}=-math.inf",
            stacklevel=4,
        )
