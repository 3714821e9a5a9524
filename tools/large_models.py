"""Export Keras 3 models of real architectures with seeded weights, too large to check in.

python tools/large_models.py FOLDER [resnet50] [bert] [bert_small] [rnn]
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import numpy as np
from keras import layers

SEED = 0


def export_resnet50(folder: Path, *, size: int = 224) -> None:
    """ResNet50 from `image` [batch, size, size, 3] to 1,000 logits."""
    keras.utils.set_random_seed(SEED)
    image = keras.Input((size, size, 3), name="image")
    model = keras.applications.ResNet50(
        weights=None, input_tensor=image, classifier_activation=None
    )
    # With untouched statistics every image gives nearly the same logits, and a comparison of
    # outputs would prove little. One training step without momentum measures real ones.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
            if layer.name.endswith("_3_bn"):
                # Full-strength random residual branches amplify rounding errors block by block.
                layer.gamma.assign(np.full(layer.gamma.shape, 0.2, np.float32))
    model(np.random.default_rng(SEED).normal(size=(4, size, size, 3)), training=True)
    model.export(str(folder), verbose=False)


def export_bert(
    folder: Path,
    *,
    depth: int = 12,
    width: int = 768,
    heads: int = 12,
    length: int = 128,
    vocabulary: int = 30522,
) -> None:
    """A BERT encoder, by default of the base size.

    It maps int32 `token_ids`, `mask` and `segment_ids` [batch, length] to `sequence` and `pooled`.
    """
    keras.utils.set_random_seed(SEED)
    inputs = {
        name: keras.Input((length,), dtype="int32", name=name)
        for name in ("token_ids", "mask", "segment_ids")
    }
    x = layers.Embedding(vocabulary, width, name="tokens")(inputs["token_ids"])
    x += layers.Embedding(2, width, name="segments")(inputs["segment_ids"])
    x = layers.LayerNormalization(name="embedding_norm")(AddPositions(name="positions")(x))
    mask = keras.ops.expand_dims(keras.ops.not_equal(inputs["mask"], 0), 1)
    for index in range(depth):
        name = f"layer_{index}"
        attention = layers.MultiHeadAttention(heads, width // heads, name=f"{name}_attention")
        x += attention(x, x, attention_mask=mask)
        x = layers.LayerNormalization(name=f"{name}_attention_norm")(x)
        wide = layers.Dense(4 * width, activation="gelu", name=f"{name}_widen")(x)
        x += layers.Dense(width, name=f"{name}_narrow")(wide)
        x = layers.LayerNormalization(name=f"{name}_output_norm")(x)
    pooled = layers.Dense(width, activation="tanh", name="pooler")(x[:, 0])
    model = keras.Model(inputs, {"sequence": x, "pooled": pooled}, name="bert")
    model.export(str(folder), verbose=False)


class AddPositions(layers.Layer):  # type: ignore[misc]  # Keras is untyped
    """Adds a learned vector for each position."""

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.table = self.add_weight(shape=input_shape[1:], initializer="uniform", name="table")

    def call(self, x: keras.KerasTensor) -> keras.KerasTensor:
        return x + self.table


def export_rnn(folder: Path, *, steps: int | None = 12, features: int = 8) -> None:
    """A bidirectional LSTM under a GRU, from `series` [batch, steps, features] to 4 scores."""
    keras.utils.set_random_seed(SEED)
    series = keras.Input((steps, features), name="series")
    x = layers.Bidirectional(layers.LSTM(16, return_sequences=True, name="lstm"))(series)
    x = layers.GRU(24, name="gru")(x)
    scores = layers.Dense(4, activation="softmax", name="scores")(x)
    keras.Model(series, {"scores": scores}, name="rnn").export(str(folder), verbose=False)


EXPORTS: dict[str, Callable[[Path], None]] = {
    "resnet50": export_resnet50,
    "bert": export_bert,
    "bert_small": partial(export_bert, depth=2, width=32, heads=4, length=16, vocabulary=100),
    "rnn": export_rnn,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="each model becomes a folder inside it")
    parser.add_argument("models", nargs="*", help=f"default: {', '.join(EXPORTS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.models if name not in EXPORTS]:
        parser.error(f"no model called {unknown[0]}; choose from {', '.join(EXPORTS)}")
    for name in arguments.models or EXPORTS:
        EXPORTS[name](arguments.folder / name)
        print(arguments.folder / name)


if __name__ == "__main__":
    main()
