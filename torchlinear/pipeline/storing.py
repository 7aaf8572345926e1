"""A trained model as plain data, and back again with every part checked."""

import json
from collections.abc import Sequence

import torch

from torchlinear.pipeline.kinds import kind_of, resolve
from torchlinear.pipeline.parts import Parts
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
        if _is_unsound(tensor, parts):
            raise ValueError(f"the model cannot be saved: {name} holds NaN or an infinity; train it again")
    return StoredModel(description, arrays | weight_arrays(weights))


def weight_arrays(weights: dict[str, torch.Tensor]) -> Arrays:
    """A state dict as it is in the file. NumPy has no bfloat16."""
    widened = {name: tensor.float() if tensor.dtype == torch.bfloat16 else tensor for name, tensor in weights.items()}
    return with_prefix("model", {name: tensor.numpy(force=True) for name, tensor in widened.items()})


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
    _load_weights(parts, {name: torch.from_numpy(array) for name, array in stored.under("model").items()})
    return parts


def _without_weights(parts: Parts) -> tuple[Json, Arrays]:
    description, arrays = parts.encoding.state()
    arrays = with_prefix(ENCODING, arrays | parts.head.tables.state())
    return description, arrays | with_prefix("lexicon", parts.lexicon.state())


def _load_weights(parts: Parts, stored: dict[str, torch.Tensor]) -> None:
    expected = parts.model.state_dict()
    if odd := sorted(stored.keys() ^ expected.keys()):
        raise ValueError(f"the array 'model.{odd[0]}' is {'unexpected' if odd[0] in stored else 'missing'}")
    for name, tensor in expected.items():
        found = stored[name]
        both_floats = found.is_floating_point() and tensor.is_floating_point()
        if found.shape != tensor.shape or not (both_floats or found.dtype == tensor.dtype):
            raise ValueError(
                f"the array 'model.{name}' must be {tensor.dtype} {list(tensor.shape)}, "
                f"got {found.dtype} {list(found.shape)}"
            )
        if _is_unsound(found, parts):
            raise ValueError(f"the array 'model.{name}' holds NaN or an infinity")
        if found.dtype == torch.float64 != tensor.dtype:
            parts.model.double()
    parts.model.load_state_dict(stored)


def _is_unsound(tensor: torch.Tensor, parts: Parts) -> bool:
    if not tensor.is_floating_point():
        return False
    return not bool((tensor < torch.inf if parts.head.generative else tensor.isfinite()).all())
