"""A trained model as plain data, and back again with every part checked."""

import json
from collections.abc import Sequence

from torchlinear.pipeline.kinds import kind_of, resolve
from torchlinear.pipeline.parts import Parts
from torchlinear.pipeline.weights import is_unsound, load_weights, weight_arrays
from torchlinear.runtime.prediction import label_code
from torchlinear.store import model_file
from torchlinear.store.description import ENCODING, Arrays, Description, Json, StoredModel, Tables, with_prefix
from torchlinear.store.options import FORMAT_1_OPTIONS, OBJECTS, Options
from torchlinear.text.features import Function
from torchlinear.text.lexicon import Lexicon


def stored_options(options: Options) -> Json:
    """Those options of the kind that are JSON. One that format 1 lacks is left out if it is not in use."""
    own, unused = kind_of(options).defaults, Options(options.task, options.kind).settings
    return {
        name: value
        for name, value in options.settings.items()
        if name in own and name not in OBJECTS and (name in FORMAT_1_OPTIONS or value != unused[name])
    }


def vocabulary_checksum(parts: Parts) -> str:
    """Tells apart corpora that are encoded as the same numbers, but whose words, attributes or labels differ."""
    description, arrays = _without_weights(parts)
    return model_file.checksum(json.dumps([parts.code.names, description]), arrays)


def store(parts: Parts, metadata: Json) -> StoredModel:
    """All of a trained model."""
    encoding, arrays = _without_weights(parts)
    description = Description(
        task=parts.options.task,
        training=parts.training,
        metadata=metadata,
        kind=parts.options.kind,
        options=stored_options(parts.options),
        labels=parts.code.names,
        data_scheme=parts.code.data_scheme,
        functions=[function.name for function in parts.encoding.functions()],
        encoding=encoding,
    )
    weights = parts.model.state_dict()
    for name, tensor in weights.items():
        if is_unsound(tensor, generative=parts.head.generative):
            raise ValueError(f"the model cannot be saved: {name} holds NaN or an infinity; train it again")
    return StoredModel(description, arrays | weight_arrays(weights))


def restore(stored: StoredModel, functions: Sequence[Function]) -> Parts:
    """The model that `store` gave, on the CPU. `functions` are the user's, in the order of their stored names."""
    description = stored.description
    given = dict(description.options)
    if "width" in description.encoding:
        given["joint_features"] = functions[0].function
    options = resolve(description.task, description.kind, given)
    kind = kind_of(options)
    code = label_code(options, description.labels, description.data_scheme)
    encoding = kind.encoding(options, code, Lexicon.from_state(stored.under("lexicon"), len(code.names)))
    if kind.head.learns_pairs:
        stored.check_size((len(code.names) + 1) ** (options.order + 1))
    head = kind.head(options, Tables.restore(stored, options.order))
    encoding.restore(stored, functions)
    parts = Parts(encoding, head, head.module(encoding).eval(), dict(description.training))
    load_weights(parts.model, stored, generative=head.generative)
    return parts


def _without_weights(parts: Parts) -> tuple[Json, Arrays]:
    description, arrays = parts.encoding.state()
    arrays = with_prefix(ENCODING, arrays | parts.head.tables.state())
    return description, arrays | with_prefix("lexicon", parts.lexicon.state())
