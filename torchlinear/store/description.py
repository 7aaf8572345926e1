"""What a model file holds: a description, and named arrays. docs/model-format.md explains each part."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from torchlinear.store.options import FORMAT_1_OPTIONS, Task
from torchlinear.text.schemes import SCHEMES

Arrays = dict[str, NDArray[Any]]
Json = dict[str, Any]

# The file's name for the encoding's part of the description, and the prefix of its arrays and of the head's.
ENCODING = "adapter"
_FORMAT_1_SCHEMES = {None, "io", "iob1", "bio", "bioes", "bilou", "bmes"}
# What features have that format 1 lacks: a step of templates, and values for missing numbers.
_LATER_FEATURES = re.compile(r"""["|]centered["|]|'typical':""")


class Description(msgspec.Struct, frozen=True):
    """The JSON part of a model file."""

    task: Task
    training: Json
    metadata: Json
    kind: str
    options: Json
    labels: Annotated[list[str], msgspec.Meta(min_length=1)]
    data_scheme: str | None
    functions: list[str]
    encoding: Json = msgspec.field(name=ENCODING)

    def __post_init__(self) -> None:
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("a label occurs twice")
        if self.data_scheme not in (None, *SCHEMES):
            raise ValueError("its data has an unknown scheme")

    @property
    def format(self) -> int:
        """The earliest model format that can hold it."""
        schemes = {self.data_scheme, self.options.get("scheme")}
        if self.kind == "bidirectional" or _LATER_FEATURES.search(str(self.encoding)):
            return 2
        return 1 if self.options.keys() <= FORMAT_1_OPTIONS and schemes <= _FORMAT_1_SCHEMES else 2


@dataclass(frozen=True)
class StoredModel:
    """A model as plain data. Its arrays may come from anywhere, so whoever uses one checks it."""

    description: Description
    arrays: Arrays

    def under(self, prefix: str) -> Arrays:
        """The arrays of one part of the model, without the prefix of their names."""
        return {name.removeprefix(f"{prefix}."): a for name, a in self.arrays.items() if name.startswith(f"{prefix}.")}

    def check_size(self, size: int) -> None:
        """Refuse to allocate more numbers for a model than its file holds."""
        if not 0 <= size <= sum(array.size for array in self.under("model").values()):
            raise ValueError(f"it describes {size:,} weights, more than it holds")


@dataclass(frozen=True)
class Tables:
    """A head's two bool tables. K labels; index K is the start or the stop.

    Attributes:
        allowed: [K+1,K+1], the pairs that the constraints allow; None without constraints.
        free: [K+1,K+1], or [K+1,K+1,K+1] at order 2, the transitions that get a weight; None where all do.
    """

    allowed: NDArray[np.bool_] | None = None
    free: NDArray[np.bool_] | None = None

    def state(self) -> Arrays:
        """The tables that there are, by name."""
        return {name: table for name, table in vars(self).items() if table is not None}

    @classmethod
    def restore(cls, stored: StoredModel, order: int) -> "Tables":
        """The tables of a model file, checked."""
        size = len(stored.description.labels) + 1
        return cls(_flags(stored, "allowed", (size, size)), _flags(stored, "free", (size,) * (order + 1)))


def _flags(stored: StoredModel, name: str, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    table = stored.arrays.get(f"{ENCODING}.{name}")
    if table is not None and (table.shape != shape or table.dtype != np.bool_):
        raise ValueError(f"the array {name!r} must be bool {list(shape)}")
    return None if table is None else table.view(np.uint8) != 0


def with_prefix(prefix: str, arrays: Mapping[str, NDArray[Any]]) -> Arrays:
    """The arrays of one part of a model, named as they are in the file."""
    return {f"{prefix}.{name}": array for name, array in arrays.items()}
