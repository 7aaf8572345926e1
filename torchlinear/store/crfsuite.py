"""CRFsuite's models as ours, and ours as CRFsuite's. Both predict the same labels. A attributes, K labels."""

import os

import numpy as np

from torchlinear.store import model_file
from torchlinear.store.description import ENCODING, Description, StoredModel, Tables, with_prefix
from torchlinear.store.options import FORMAT_1_OPTIONS, Options
from torchlinear.text import schemes
from torchlinear.text.crfsuite_model import MAX_LABELS, CrfsuiteModel, Weights, read_crfsuite_model
from torchlinear.text.crfsuite_writing import crfsuite_bytes
from torchlinear.text.errors import notify, quote
from torchlinear.text.features import Dicts, Featurizer
from torchlinear.text.features.storage import strings_from_arrays
from torchlinear.text.features.strings import offsets_of
from torchlinear.text.labels.code import check_label_count
from torchlinear.text.labels.transitions import transition_masks
from torchlinear.text.lexicon import Lexicon

# CRFsuite has no minus infinity. It also takes the exponential of a token's scores, so those at the ends stay moderate.
_FORBIDDEN_PAIR, _FORBIDDEN_END = -1e6, -200.0
# The attributes with which CRFsuite's own examples mark the first and the last token.
_ENDS = ("__BOS__", "__EOS__")


def read(source: model_file.Source) -> StoredModel:
    """The CRF in a binary CRFsuite file, with its labels and attributes in the file's order."""
    found = read_crfsuite_model(source)
    try:
        check_label_count(len(found.labels), 1)
        features, names = Featurizer.from_names(Dicts(normalize=False), found.attributes).state()
    except ValueError as error:
        raise ValueError(f"{model_file.name_of(source)}: {error}") from None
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


def write(path: str | os.PathLike[str], stored: StoredModel, bias: str | None = None) -> None:
    """See `torchlinear.export_crfsuite`."""
    try:
        content = crfsuite_bytes(model := exported(stored, bias))
    except ValueError as error:
        raise ValueError(f"the model cannot be exported to CRFsuite: {error}") from None
    if cut := [name for name in (*model.labels, *model.attributes) if "\0" in name]:
        notify(f"CRFsuite ends a name at a NUL, so it will misread {quote(cut[0])} ({len(cut):,} such names in all)")
    model_file.write(path, content)


def exported(stored: StoredModel, bias: str | None = None) -> CrfsuiteModel:
    """The weights that are not 0, and their attributes. A ValueError says why CRFsuite cannot hold a model."""
    description, weights = stored.description, stored.under("model")
    options, size = _exportable_options(description), len(description.labels)
    names = strings_from_arrays(stored.arrays, f"{ENCODING}.features.attributes").unpack()
    values = weights["encoder.weight"].astype(np.float64).ravel()
    keys = np.arange(len(values))  # attribute * K + label
    if "encoder.pair_offsets" in weights:
        keys = size * np.arange(len(names)).repeat(np.diff(weights["encoder.pair_offsets"]))
        keys += weights["encoder.pair_outputs"]
    tables, ends = Tables.restore(stored, 1), options.boundaries
    masks = transition_masks(size, 1, start=ends, stop=ends, allowed=tables.allowed, seen=tables.free)
    table = np.where(masks.free, weights["transitions.weight"], masks.fixed).astype(np.float64)
    start, stop = (np.where(each > -np.inf, each, _FORBIDDEN_END) for each in (table[-1, :-1], table[:-1, -1]))
    pairs = np.where(table > -np.inf, table, _FORBIDDEN_PAIR)[:-1, :-1]
    if start.any() or stop.any():
        first, last = _carriers(names, bias)
        if first == last:
            # Every token now gets both weights. Each transition takes them back from the two tokens that it joins.
            pairs -= start + stop[:, None]
        keys = np.concatenate([keys, *(size * names.index(name) + np.arange(size) for name in (first, last))])
        keys, places = np.unique(keys, return_inverse=True)
        values = np.bincount(places, np.concatenate([values, start, stop])).astype(np.float64)
    attributes, labels = np.divmod(keys[values != 0], size)
    used, attributes = np.unique(attributes, return_inverse=True)
    states = Weights(np.stack([attributes, labels], axis=1), values[values != 0])
    transitions = Weights(np.argwhere(pairs), pairs[pairs != 0])
    return CrfsuiteModel(description.labels, [names[number] for number in used.tolist()], states, transitions)


def _exportable_options(description: Description) -> Options:
    if (description.task, description.kind) != ("tagger", "crf"):
        raise ValueError(f"CRFsuite has only CRF taggers, and this is a {description.kind!r} {description.task}")
    if later := sorted(description.options.keys() - FORMAT_1_OPTIONS - {"tokenizer"}):
        raise ValueError(f"CRFsuite has nothing like its option {later[0]}")
    options = Options(description.task, description.kind).replace(**description.options)
    sources = {source["kind"] for source in description.encoding["features"]["sources"]}
    for found, cause in (
        (
            sources - {"dicts", "function"},
            "it computes its own features, which CRFsuite cannot; train on feature dicts",
        ),
        (options.order != 1 or options.paired, "CRFsuite has only order 1, and no features of pairs of labels"),
        (options.hash_size, "its attributes are hashed, and CRFsuite needs their names; train without hash_size"),
        (options.tag_dictionary, "CRFsuite has no tag dictionary; train with tag_dictionary=0"),
        (len(description.labels) > MAX_LABELS, f"it has more than {MAX_LABELS:,} labels"),
        (
            options.scheme not in (None, description.data_scheme),
            f"it turns labels of scheme {options.scheme} into {description.data_scheme}, which CRFsuite cannot; "
            "train without a scheme",
        ),
    ):
        if found:
            raise ValueError(cause)
    return options


def _carriers(names: list[str], bias: str | None) -> tuple[str, str]:
    """The attributes that take the weights of the first label and of the last, for which CRFsuite has no place."""
    if bias is not None:
        if bias not in names:
            raise ValueError(f"it has no attribute {quote(bias)} to serve as the bias; its first are {names[:3]}")
        return bias, bias
    if all(name in names for name in _ENDS):
        notify("start and stop weights went to __BOS__ and __EOS__, which must mark each first and last token")
        return _ENDS
    if "bias" in names:
        notify("start and stop weights went to the attribute 'bias', which every token must have, with the value 1")
        return "bias", "bias"
    raise ValueError(
        "it has weights or constraints for the first and last label, and CRFsuite has none; name an attribute that "
        "every token has as the bias (--bias), or train with boundaries=False (--no-boundaries) and no constraints"
    )
