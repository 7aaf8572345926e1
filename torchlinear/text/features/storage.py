"""Sources as JSON and arrays, and back, trusting nothing that is read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchlinear.text.errors import quote
from torchlinear.text.features.dicts import Dicts, Function
from torchlinear.text.features.gazetteer import Gazetteer
from torchlinear.text.features.ngrams import WordNgrams
from torchlinear.text.features.source import Source, stored
from torchlinear.text.features.strings import Strings
from torchlinear.text.features.templates import Template

MAX_SOURCES = 4096
_KINDS: dict[str, type[Template | Dicts | Gazetteer | WordNgrams]] = {
    "template": Template,
    "dicts": Dicts,
    "gazetteer": Gazetteer,
    "word_ngrams": WordNgrams,
}


def strings_to_arrays(strings: Strings, key: str) -> dict[str, NDArray[Any]]:
    """The two arrays of some strings, named after `key`."""
    return {f"{key}.text": strings.text, f"{key}.bounds": strings.bounds}


def strings_from_arrays(arrays: Mapping[str, NDArray[Any]], key: str) -> Strings:
    """The strings that `strings_to_arrays` named after `key`."""
    return Strings.checked(arrays.get(f"{key}.text"), arrays.get(f"{key}.bounds"), quote(key))


def store_sources(sources: Sequence[Source]) -> tuple[list[dict[str, Any]], dict[str, NDArray[Any]]]:
    """A JSON object for each source. Strings and arrays go to the arrays, and leave their key in their place."""
    configs = []
    arrays: dict[str, NDArray[Any]] = {}
    for number, source in enumerate(sources):
        config: dict[str, Any] = {
            "kind": next((name for name, kind in _KINDS.items() if isinstance(source, kind)), "function")
        }
        for name, value in source.state().items():
            if isinstance(value, Strings):
                arrays |= strings_to_arrays(value, f"source{number}.{name}")
                value = {"strings": f"source{number}.{name}"}
            elif isinstance(value, np.ndarray):
                arrays[f"source{number}.{name}"], value = value, {"array": f"source{number}.{name}"}
            config[name] = value
        configs.append(config)
    return configs, arrays


def function_names(configs: Sequence[Any]) -> list[str]:
    """The names of the user's functions among stored sources."""
    return [
        stored(config, "name", str)
        for config in configs
        if isinstance(config, dict) and config.get("kind") == "function"
    ]


def match_functions(names: Sequence[str], functions: Sequence[Callable[..., Any] | Function]) -> list[Function]:
    """The functions that have these names, in their order."""
    given = [function if isinstance(function, Function) else Function(function) for function in functions]
    if sorted(function.name for function in given) != sorted(names):
        raise ValueError(
            f"the model was trained with the feature functions {list(names)}, and a model file holds no code: pass "
            f"the same ones again (got {[function.name for function in given]}; Function(f, name=...) renames one)"
        )
    return [given.pop([function.name for function in given].index(name)) for name in names]


def restore_sources(
    configs: Sequence[Any], arrays: Mapping[str, NDArray[Any]], functions: Sequence[Function]
) -> list[Source]:
    """The sources that `store_sources` described, with `functions` in the places of the user's."""
    if not 1 <= len(configs) <= MAX_SOURCES:
        raise ValueError(f"expected 1 to {MAX_SOURCES} feature sources, got {len(configs)}")
    remaining = iter(functions)
    sources: list[Source] = []
    for config in configs:
        if not isinstance(config, dict):
            raise ValueError(f"a feature source should be an object, got {quote(config)}")
        kind = stored(config, "kind", str)
        if kind == "function":
            sources.append(next(remaining).with_stored_probe(config))
        elif kind in _KINDS:
            sources.append(_KINDS[kind].from_state({name: _fetched(value, arrays) for name, value in config.items()}))
        else:
            raise ValueError(f"unknown kind of features {quote(kind)}; the model may be from a newer torchlinear")
    return sources


def _fetched(value: Any, arrays: Mapping[str, NDArray[Any]]) -> Any:
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return arrays.get(stored(value, "array", str))
    return strings_from_arrays(arrays, stored(value, "strings", str))
