"""Opening the taggers and classifiers that version 0.1.0 pickled.

Those pickles name classes that are gone. Each becomes an empty class here, whose attributes are then read into a
model of format 1. Later pickles hold the bytes of the model's file, so this module never has to grow.
"""

import sys
from functools import cache
from types import ModuleType
from typing import Any

from torchlinear.models.sparse import SparseLinear
from torchlinear.pipeline import storing
from torchlinear.pipeline.kinds import kind_of
from torchlinear.pipeline.weights import weight_arrays
from torchlinear.store import model_file
from torchlinear.store.description import ENCODING, Description, StoredModel, with_prefix
from torchlinear.store.options import Options, Task
from torchlinear.text.features import Function
from torchlinear.text.lexicon import Lexicon

# They also name `pipeline.blocks.Rows`, which that module still imports.
_GONE = "chain_adapters classifier_adapters event_adapters hmm_adapter non_markov_adapter lexicon options translation"


@cache
def empty_class(name: str) -> type:
    """What stands for a class that is gone."""
    if not name[0].isupper():
        raise AttributeError(name)
    return type(name, (), {})


for _name in _GONE.split():
    _module = sys.modules[f"torchlinear.pipeline.{_name}"] = ModuleType(f"torchlinear.pipeline.{_name}")
    vars(_module)["__getattr__"] = empty_class


def convert(state: dict[str, Any], task: Task) -> dict[str, Any]:
    """An old predictor's attributes, as `Predictor.__getstate__` gives them now."""
    adapter, training = state.pop("_adapter"), state.pop("_training")
    options = _options(state.pop("_options"), task).replace(scheme_for_words=state.pop("_span_scheme", None))
    for name in ("_adapter_type", "_translated"):
        state.pop(name, None)
    return state | {"_options": options, "_parts": adapter and _file(adapter, task, training)}


def _options(old: Any, task: Task) -> Options:
    values = {name: value for name, value in vars(old).items() if name not in ("kind", "settings")}
    options = Options(task, old.kind).replace(**values, **old.settings)
    return kind_of(options).encoding.complete(options)


def _file(adapter: Any, task: Task, training: dict[str, Any]) -> tuple[bytes, list[Function]]:
    options, encoding, functions = _options(adapter.options, task), {}, []
    arrays = {name: table.numpy() for name in ("allowed", "free") if (table := vars(adapter).get(name)) is not None}
    if hasattr(adapter, "featurizer"):
        encoding["features"], names = adapter.featurizer.state()
        arrays |= with_prefix("features", names)
        functions = [source for source in adapter.featurizer.sources if isinstance(source, Function)]
    if hasattr(adapter, "events"):
        arrays["events"] = adapter.events
    elif options.joint_features is not None:
        encoding["width"], functions = adapter.model.num_labels, [Function(options.joint_features)]
    elif hasattr(adapter, "encoder"):
        linears = [module for module in adapter.encoder.modules() if isinstance(module, SparseLinear)]
        encoding["num_pairs"] = [None if each.pair_outputs is None else len(each.pair_outputs) for each in linears]
    names, stored = [function.name for function in functions], storing.stored_options(options)
    description = Description(
        task, training, {}, options.kind, stored, adapter.labels, adapter.data_scheme, names, encoding
    )
    arrays = with_prefix(ENCODING, arrays) | with_prefix("lexicon", Lexicon.state(adapter.lexicon))
    arrays |= weight_arrays(adapter.model.state_dict())
    return model_file.to_bytes(StoredModel(description, arrays)), functions
