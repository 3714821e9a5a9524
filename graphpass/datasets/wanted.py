"""What a signature takes, and the batches that a data set gives it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphpass.io.tensor_data import Array
from graphpass.ir.attrs import Shape
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed

_MOST_BYTES = 2**22


class DataError(OptionError):
    """Its text follows the name of the file."""


class MisfitError(DataError):
    """The data may be sound, and meant for another signature."""


@dataclass(frozen=True)
class Input:
    """`aliases` are the names of its tensor. With `features`, it takes tf.Examples with values of
    those dtypes. With `decodes`, it takes the bytes of files, which may be in `base64`."""

    dtype: str
    shape: Shape
    aliases: tuple[str, ...] = ()
    features: Mapping[str, str] = field(default_factory=dict)
    decodes: bool = False
    base64: bool = False


@dataclass(frozen=True)
class Wanted:
    """A batch has at most `rows`. Unless the model `has_rows`, arrays are never cut."""

    signature: str
    inputs: Mapping[str, Input]
    rows: int
    has_rows: bool = True
    is_exact: bool = False
    """The user chose `rows`, so a batch's size in bytes does not count."""
    pixel_range: tuple[float, float] | None = None

    @property
    def required(self) -> list[str]:
        """A flag or a rate beside the real inputs may be left to be made up."""
        return [key for key, one in self.inputs.items() if one.shape] or [*self.inputs]

    def only(self, holding: str) -> tuple[str, Input]:
        """The input that data without names is for."""
        if len(self.required) != 1:
            raise MisfitError(
                f"holds {holding} for one input, and the model takes {listed(self.required)}; "
                "use .npz, CSV or JSON Lines, which name each"
            )
        return self.required[0], self.inputs[self.required[0]]

    def matched(self, names: Iterable[str]) -> dict[str, str]:
        """The name that stands for each input, of those that have one."""
        given, found = set(names), dict[str, str]()
        for key, one in self.inputs.items():
            # One input's node may be named like another's key, and then the key is what was meant.
            for name in (key, *(alias for alias in one.aliases if alias not in self.inputs)):
                if name in given:
                    found.setdefault(key, name)
        return found

    def batch_size(self, row_bytes: int) -> int:
        fitting = self.rows if self.is_exact else _MOST_BYTES // max(row_bytes, 1)
        return max(min(self.rows, fitting), 1)


class Batch(NamedTuple):
    """One request. `places` says where each row is from.

    For a fixed batch size, repeated rows have `filled` it up to so many.
    """

    arrays: Mapping[str, Array]
    places: Sequence[str]
    filled: int | None = None


def as_request(wanted: Wanted, arrays: Mapping[str, Array], place: str = "") -> Batch:
    """Arrays that are sent as they are."""
    counts = {len(array) for array in arrays.values() if array.ndim}
    if len(counts) != 1 or not wanted.has_rows or (place and counts == {1}):
        return Batch(arrays, [place or "row 0"])
    return Batch(arrays, [f"{place}, row {n}".removeprefix(", ") for n in range(counts.pop())])
