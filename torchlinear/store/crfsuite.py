"""A CRFsuite model as one of ours, which predicts alike and can be saved and trained further."""

import os

import numpy as np

from torchlinear.store.description import ENCODING, Description, StoredModel, with_prefix
from torchlinear.text import schemes
from torchlinear.text.crfsuite_model import read_crfsuite_model
from torchlinear.text.features import Dicts, Featurizer
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.labels.code import check_label_count
from torchlinear.text.lexicon import Lexicon


def read(path: str | os.PathLike[str]) -> StoredModel:
    """The CRF in a binary CRFsuite file, with its labels and attributes in the file's order."""
    found = read_crfsuite_model(path)
    try:
        check_label_count(len(found.labels), 1)
        features, names = Featurizer.from_names(Dicts(normalize=False), found.attributes).state()
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    shape, pairs = (len(found.labels) + 1,) * 2, tuple(found.transitions.pairs.T)
    transitions, free = np.zeros(shape, np.float32), np.zeros(shape, bool)
    transitions[pairs], free[pairs] = found.transitions.values, True
    attributes, outputs = found.states.pairs.T
    weights = {
        "encoder.weight": found.states.values.astype(np.float32),
        "encoder.pair_offsets": offsets_of(np.bincount(attributes, minlength=len(found.attributes))).astype(np.int32),
        "encoder.pair_outputs": outputs.astype(np.int32),
        "transitions.weight": transitions,
    }
    description = Description(
        task="tagger",
        training={},
        metadata={},
        kind="crf",
        # Further training then chooses new pairs as CRFsuite does by default.
        options={"pairs": "seen", "min_pair_count": 0.0, "boundaries": False, "constraints": False},
        labels=found.labels,
        data_scheme=schemes.detect([label] for label in found.labels),
        functions=[],
        encoding={"features": features, "num_pairs": [len(outputs)]},
    )
    arrays = with_prefix(ENCODING, {**with_prefix("features", names), "free": free})
    return StoredModel(description, arrays | with_prefix("lexicon", Lexicon().state()) | with_prefix("model", weights))
