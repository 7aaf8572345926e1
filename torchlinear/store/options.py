"""The choices that define a tagger or a classifier: one record, from a flag or an argument to the model file."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Integral
from typing import Annotated, Any, Literal, get_args, get_type_hints

import msgspec
import numpy as np
from msgspec import Meta

from torchlinear.text.documents.tokenizer import Tokenizer
from torchlinear.text.errors import InputTypeError, quote
from torchlinear.text.features import Gazetteer
from torchlinear.text.schemes import scheme_name

MAX_BEAM = 10_000
_LARGEST = sys.float_info.max

# Each description completes the sentence "NAME must be ...".
Flag = Annotated[bool, Meta(description="True or False")]
Count = Annotated[int, Meta(ge=0, lt=2**31, description="a whole number, at least 0")]
Size = Annotated[int, Meta(ge=1, lt=2**31, description="a whole number, at least 1")]
Number = Annotated[float, Meta(ge=-_LARGEST, le=_LARGEST, description="a finite number")]
Name = Annotated[str, Meta(description="a string")]
Source = Annotated[str, Meta(min_length=1, description="a name or a path")]
NumberOrName = Annotated[float | str, Meta(description="a number or the name of a method")]
Order = Annotated[int, Meta(ge=1, le=2, description="one of 1, 2")]
Width = Annotated[int, Meta(ge=1, le=MAX_BEAM, description=f"a whole number, at least 1 and at most {MAX_BEAM:,}")]
Weight = Annotated[float, Meta(ge=0, le=1e30)]
ClassWeights = Annotated[
    Literal["balanced"] | dict[str, Weight],
    Meta(description="'balanced', or a dict from labels to numbers of at least 0"),
]
Pairs = Literal["seen", "all"]
Task = Literal["tagger", "classifier"]

# These may hold code or large tables. A model file keeps them with the encoding, not with the options.
OBJECTS = ("features", "gazetteers", "joint_features", "module")
# Two values of `encoder` that name no pretrained model, and the `features` of a model that has only its encoder.
BILSTM, MODULE, NO_FEATURES = "bilstm", "<module>", "none"
# The options of model format 1. A later one is stored only where it is in use, and the file is then of format 2.
FORMAT_1_OPTIONS = frozenset(
    """min_count hash_size pairs min_pair_count paired order boundaries transition_pairs scheme constraints
    tag_dictionary beam early_update reference event_model unknown rare_count max_suffix smoothing suffix_smoothing
    transition_smoothing""".split()  # noqa: SIM905
)


class Options(msgspec.Struct, frozen=True):
    """The arguments of a `Tagger` or a `Classifier`, which describe them, with the defaults of the kind filled in.

    An option that the kind lacks has the value that is written here.

    Attributes:
        label_type: that of a classifier's labels, if they are not strings. Training sets it.
        scheme_for_words: the `scheme` to take if the data turns out to be words with BIO labels.
        module: the user's `encoder`, whose name is then `MODULE`.
    """

    task: Task
    kind: str
    features: Any = "auto"
    gazetteers: list[Gazetteer] | None = None
    joint_features: Callable[[Any, str], Any] | None = None
    min_count: Size = 1
    hash_size: Size | None = None
    pairs: Pairs = "seen"
    min_pair_count: Number | None = None
    paired: Flag = False
    order: Order = 1
    boundaries: Flag = True
    transition_pairs: Pairs | None = None
    scheme: Name | None = None
    scheme_for_words: Name | None = None
    constraints: Flag = False
    nested: Flag | None = None
    max_states: Size | None = None
    label_parts: Flag | None = None
    margin: Annotated[float, Meta(ge=0, le=100, description="a number from 0 to 100")] | None = None
    tokenizer: Tokenizer | None = None
    tag_dictionary: Count = 0
    beam: Width | None = None
    early_update: Flag | None = None
    across_sentences: Flag = False
    reference: Name | None = None
    class_weights: ClassWeights | None = None
    label_type: Literal["int", "bool"] | None = None
    event_model: Literal["auto", "multinomial", "bernoulli", "gaussian"] | None = None
    unknown: Literal["suffix", "weischedel", "single"] | None = None
    rare_count: Count | None = None
    max_suffix: Annotated[int, Meta(ge=0, le=100, description="a whole number from 0 to 100")] | None = None
    smoothing: Number | None = None
    suffix_smoothing: NumberOrName | None = None
    transition_smoothing: NumberOrName | None = None
    encoder: Source | None = None
    module: Any = None
    freeze: Flag = False
    vectors: Source | None = None
    histories: Annotated[int, Meta(ge=0, le=2000, description="a whole number from 0 to 2,000")] = 0

    def __post_init__(self) -> None:
        if self.nested and (self.scheme or self.tag_dictionary or not self.constraints):
            raise ValueError("nested entities have their own scheme and constraints, and take no tag dictionary")
        if self.label_parts and self.scheme:
            raise ValueError("labels with parts are not spans, so label_parts cannot go with a scheme")
        if self.constraints and self.tag_dictionary:
            raise ValueError(
                "constraints and a tag dictionary together can leave a sentence no legal labels; "
                "pass tag_dictionary=0 or constraints=False"
            )

    @property
    def sequences(self) -> bool:
        """True for a tagger, False for a classifier."""
        return self.task == "tagger"

    @property
    def trains_network(self) -> bool:
        """Whether there is an encoder that is not frozen."""
        return self.encoder is not None and not self.freeze

    @property
    def settings(self) -> dict[str, Any]:
        """The options by name."""
        return msgspec.structs.asdict(self)

    def __reduce__(self) -> tuple[Callable[[], "Options"], tuple[()]]:
        # By name, so that a pickle still opens when there are more options.
        return partial(Options, **self.settings), ()

    def replace(self, **changes: object) -> "Options":
        """A copy with some options changed. Each new value is checked."""
        checked: dict[str, Any] = {name: _checked(name, value) for name, value in changes.items()}
        return Options(**self.settings | checked)


_TYPES = get_type_hints(Options, include_extras=True)


def _checked(name: str, value: object) -> object:
    if name not in _TYPES:
        raise ValueError(f"there is no option {quote(name)}")
    if name == "gazetteers" and value is not None:
        return _gazetteers(value)
    if name in OBJECTS:
        return value
    if isinstance(value, os.PathLike):  # A folder may be called "bilstm" too.
        value = os.path.join(os.curdir, BILSTM) if os.fspath(value) == BILSTM else os.fspath(value)
    if name == "reference" and isinstance(value, Integral):  # A label is stored as a string.
        return str(value)
    if name == "class_weights" and isinstance(value, Mapping):
        value = {str(label): each.item() if isinstance(each, np.generic) else each for label, each in value.items()}
    if name == "scheme" and value is not None:
        return scheme_name(value)  # type: ignore[arg-type]
    try:
        return msgspec.convert(value.item() if isinstance(value, np.generic) else value, _TYPES[name])
    except msgspec.ValidationError:
        raise InputTypeError(f"{name} must be {_expected(_TYPES[name])}, got {quote(value)}") from None


def _expected(hint: object) -> str:
    """What a type allows, in words."""
    parts = get_args(hint)
    if isinstance(parts[-1], Meta):
        return str(parts[-1].description)
    return _expected(parts[0]) if parts[-1] is type(None) else f"one of {', '.join(map(repr, parts))}"


def _gazetteers(given: object) -> list[Gazetteer]:
    if isinstance(given, Mapping):
        return [Gazetteer(name, entries) for name, entries in given.items()]
    if not isinstance(given, list | tuple) or not all(isinstance(entry, Gazetteer) for entry in given):
        raise TypeError("gazetteers must be a dict from a name to its entries, or a list of Gazetteer")
    return list(given)
