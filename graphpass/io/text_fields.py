"""Protobuf text without its schema, read so that no field can go unnoticed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from google.protobuf import text_format

from graphpass.errors import OptionError
from graphpass.wording import listed, printable

_T = TypeVar("_T")
_MAX_DEPTH = 16
_CLOSERS = {"{": "}", "<": ">"}
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Fields:
    """One message. Each getter marks its field as read; `unread` lists the rest."""

    def __init__(self, source: str, path: str = "") -> None:
        self._source, self._path = source, path
        self._values: dict[str, list[Fields | bytes | str]] = {}
        self._read: set[str] = set()

    @classmethod
    def parse(cls, text: str, source: str) -> "Fields":
        """`source` names the text in messages. Raises `OptionError`."""
        tokens: Any = text_format.Tokenizer(text.splitlines())
        fields = cls(source)
        try:
            fields._fill(tokens, "")
        except text_format.ParseError as error:
            cause = printable(str(error)[:200])
            raise OptionError(
                f"{source} is not protobuf text ({cause}); mend that place"
            ) from error
        return fields

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def messages(self, name: str) -> list["Fields"]:
        return self._all(
            name, "a message in braces", lambda v: v if isinstance(v, Fields) else None
        )

    def message(self, name: str) -> "Fields":
        return self._one(name, self.messages(name), Fields(self._source))

    def texts(self, name: str) -> list[str]:
        return [value.decode(errors="replace") for value in self._strings(name)]

    def text(self, name: str) -> str:
        return self._one(name, self.texts(name), "")

    def blob(self, name: str) -> bytes:
        return self._one(name, self._strings(name), b"")

    def numbers(self, name: str) -> list[int]:
        return self._all(name, "a whole number", _number)

    def number(self, name: str) -> int:
        return self._one(name, self.numbers(name), 0)

    def flag(self, name: str) -> bool:
        values = self._all(name, "true or false", lambda v: _BOOLEANS.get(str(v).lower()))
        return self._one(name, values, False)

    def choice(self, name: str, words: Sequence[str]) -> str:
        """An enum whose values are `words`, in the order of their numbers."""
        known: dict[object, str] = {k: word for n, word in enumerate(words) for k in (word, str(n))}
        return self._one(name, self._all(name, f"one of {listed(words)}", known.get), words[0])

    def unread(self) -> Iterator[str]:
        for name, values in self._values.items():
            if name not in self._read:
                yield self._path + name
            else:
                yield from (path for v in values if isinstance(v, Fields) for path in v.unread())

    def error(self, name: str, problem: str) -> OptionError:
        return OptionError(f"{self._source}: {self._path}{name} {problem}")

    def _strings(self, name: str) -> list[bytes]:
        return self._all(name, "a quoted string", lambda v: v if isinstance(v, bytes) else None)

    def _all(self, name: str, kind: str, convert: Callable[[Any], _T | None]) -> list[_T]:
        self._read.add(name)
        found = [convert(value) for value in self._values.get(name, ())]
        if any(value is None for value in found):
            raise self.error(name, f"must be {kind}")
        return [value for value in found if value is not None]

    def _one(self, name: str, values: Sequence[_T], default: _T) -> _T:
        if len(values) > 1:
            raise self.error(name, "is given twice; keep one")
        return values[0] if values else default

    def _fill(self, tokens: Any, closer: str) -> None:
        while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
            name = tokens.ConsumeIdentifier()
            values = self._values.setdefault(name, [])
            tokens.TryConsume(":")
            if tokens.TryConsume("["):
                while not tokens.TryConsume("]"):
                    values.append(self._value(tokens, name))
                    tokens.TryConsume(",")
            else:
                values.append(self._value(tokens, name))
            if not tokens.TryConsume(","):
                tokens.TryConsume(";")

    def _value(self, tokens: Any, name: str) -> "Fields | bytes | str":
        word: str = tokens.token
        if word.startswith(("'", '"')):
            return bytes(tokens.ConsumeByteString())
        if not word or self._path.count(".") > _MAX_DEPTH:
            raise tokens.ParseError("Expected a value.")
        tokens.NextToken()
        if word not in _CLOSERS:
            return word
        inner = Fields(self._source, f"{self._path}{name}.")
        inner._fill(tokens, _CLOSERS[word])
        return inner


def _number(value: object) -> int | None:
    try:
        return int(value, 0) if isinstance(value, str) else None
    except ValueError:
        return None
