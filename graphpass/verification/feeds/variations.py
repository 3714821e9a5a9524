"""Changes that turn an ordinary feed into one that is likelier to tell two models apart."""

from dataclasses import dataclass

import numpy as np

from graphpass.runtime import Array

STYLES = (
    "{title}",
    "{upper}",
    "{text}!",
    "{title}.",
    "{text}, {text}?",
    " {text} ",
    "{text}\t{text}\n",
    "{text}  {text}",
    "{text}'s",
    '"{text}";',
    "({text}-42_#@/:)",
    "<br />{text}",
    "{text}é",
    "É{upper} Straße",
    "{text} 東京 🙂",
)


@dataclass(frozen=True)
class Variation:
    """A `share` of the elements become `numbers` or `words`, after floats are scaled.

    With `padded`, that share is the end of each row. `style`, one of `STYLES`, gives text capitals,
    punctuation or letters beyond ASCII, and `repeats` makes it longer.
    `ignores_names` treats no input as a
    mask, a count or a mode flag. With `only`, the other inputs stay ordinary.
    """

    numbers: tuple[float, ...] = ()
    words: tuple[bytes, ...] = ()
    share: float = 0.5
    scale: float = 1.0
    padded: bool = False
    style: str | None = None
    repeats: int = 1
    ignores_names: bool = False
    only: str | None = None

    def of_numbers(self, array: Array, bound: int | None, rng: np.random.Generator) -> Array:
        """`array`, varied. Where it indexes `bound` rows, it keeps within them, or is -1."""
        kind = array.dtype.kind
        usable = list(self.numbers) if kind in "iuf" else []
        if kind in "iu":
            limits = np.iinfo(array.dtype)
            usable = [n for n in usable if limits.min <= n <= limits.max and n == int(n)]
        if bound is not None:
            usable = [n for n in usable if 0 <= n < bound or self.numbers == (-1,)]
        with np.errstate(over="ignore"):
            if kind in "fc" and bound is None:
                array = np.asarray(array * self.scale, array.dtype)
            if not usable:
                return array
            values = rng.permutation(np.array(usable, array.dtype))
        if self.padded and array.ndim:
            chosen = np.arange(array.shape[-1]) >= array.shape[-1] * (1 - self.share)
            chosen = np.broadcast_to(chosen, array.shape)
        else:
            # Rounded up, so that a scalar gets its turn too.
            ranks = rng.permutation(array.size).reshape(array.shape)
            chosen = np.asarray(ranks < array.size * self.share)
        varied = array.copy()
        varied[chosen] = np.resize(values, int(chosen.sum()))
        return varied

    def of_text(self, text: bytes, rng: np.random.Generator) -> bytes:
        if self.words and rng.random() < self.share:
            text = self.words[rng.integers(len(self.words))]
        if self.style is not None:
            plain = text.decode(errors="ignore")
            text = self.style.format(text=plain, title=plain.title(), upper=plain.upper()).encode()
        return b" ".join([text] * self.repeats)
