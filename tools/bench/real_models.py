"""Export the models and the data of the benchmarks.

    python tools/bench/real_models.py FOLDER NAME...

This runs in an environment of its own, with tensorflow, tf-keras, transformers<5, safetensors,
pillow and scikit-image. It downloads the weights of timm/resnet50.a1_in1k and of
distilbert/distilbert-base-uncased-finetuned-sst-2-english.
"""

import contextlib
import importlib.util
import json
import os
import pydoc_data.topics
import re
import sys
from pathlib import Path

import numpy as np

_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_ROWS, _TOKENS = 200, 32


def residual_network(keras, depths, widths, kernels, add_norm):
    """ResNet v1.5. `add_norm(x, name, width, kernel, stride)` adds a convolution and its norm."""
    layers = keras.layers
    image = keras.Input((224, 224, 3), name="image")
    x = layers.ReLU()(add_norm(layers.Rescaling(1 / 57.6, -1.99)(image), "conv1", 64, 7, 2))
    x = layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, depth in enumerate(depths):
        for block in range(depth):
            scope, stride, y = f"layer{stage + 1}.{block}", 1 + (stage > 0 and block == 0), x
            for at, (width, kernel) in enumerate(zip(widths, kernels, strict=True)):
                step = stride if at == kernels.index(3) else 1
                y = layers.ReLU()(y) if at else y
                y = add_norm(y, f"{scope}.conv{at + 1}", width << stage, kernel, step)
            if x.shape[1:] != y.shape[1:]:
                x = add_norm(x, f"{scope}.downsample.0", y.shape[-1], 1, stride)
            x = layers.ReLU()(x + y)
    pooled = layers.GlobalAveragePooling2D()(x)
    return keras.Model(image, layers.Dense(1000, activation="softmax", name="fc")(pooled))


def normed_convolutions(keras, weights=None):
    def add(x, name, width, kernel, stride):
        label = name.replace(".", "_")
        convolution = keras.layers.Conv2D(width, kernel, stride, use_bias=False, name=label)
        norm = keras.layers.BatchNormalization(epsilon=1e-5, name=f"{label}_bn")
        if stride == 1:
            convolution.padding = "same"
        elif kernel > 1:
            x = keras.layers.ZeroPadding2D(kernel // 2)(x)
        x = norm(convolution(x))
        if weights:
            own = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            parts = ("weight", "bias", "running_mean", "running_var")
            convolution.set_weights([weights[f"{name}.weight"].transpose(2, 3, 1, 0)])
            norm.set_weights([weights[f"{own}.{part}"] for part in parts])
        return x

    return add


def resnet50_real(path):
    import keras
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors"))
    add = normed_convolutions(keras, weights)
    model = residual_network(keras, (3, 4, 6, 3), (64, 64, 256), (1, 3, 1), add)
    model.get_layer("fc").set_weights([weights["fc.weight"].T, weights["fc.bias"]])
    model.export(path, verbose=False)


def resnet18_adam(path):
    """Seeded weights, saved by Keras 2 with the slots of its optimiser."""
    import tf_keras as keras

    keras.utils.set_random_seed(0)
    model = residual_network(keras, (2, 2, 2, 2), (64, 64), (3, 3), normed_convolutions(keras))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.optimizer.build(model.trainable_variables)
    model.save(path)


def distilbert(path):
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import transformers
    from safetensors.numpy import load_file

    class Weights(dict):
        """transformers 4.57 iterates over the file, which safetensors does not allow."""

        get_tensor = dict.__getitem__

        def metadata(self):
            return {"format": "pt"}

    def opened(file, **_):
        return contextlib.nullcontext(Weights(load_file(file)))

    importlib.import_module("transformers.modeling_tf_utils").safe_open = opened
    model = transformers.TFAutoModelForSequenceClassification.from_pretrained(_SST2)
    model.save_pretrained(path, saved_model=True)


def t5(path):
    """A greedy `generate` of a small seeded T5. Most of its functions serve no request."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    import tensorflow as tf
    import transformers

    sizes = {"vocab_size": 1000, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}
    config = transformers.T5Config(num_heads=4, decoder_start_token_id=0, **sizes)
    model = transformers.TFT5ForConditionalGeneration(config)
    model(model.dummy_inputs)
    specs = [tf.TensorSpec([None, None], tf.int32, key) for key in ("input_ids", "attention_mask")]

    @tf.function(input_signature=specs)
    def serve(ids, mask):
        return {"sequences": model.generate(ids, attention_mask=mask, max_new_tokens=8)}

    tf.saved_model.save(model, str(path), serve)


def photos(path):
    """Seeded crops of the photographs that scikit-image ships."""
    from PIL import Image

    folder = Path(importlib.util.find_spec("skimage").origin).with_name("data")
    pictures, rng = [Image.open(folder / name) for name in _PHOTOS], np.random.default_rng(0)
    path.mkdir()
    for row in range(_ROWS):
        picture = pictures[row % len(pictures)].convert("RGB")
        side = int(min(picture.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(0, size - side + 1)) for size in picture.size)
        crop = picture.crop((left, top, left + side, top + side))
        crop.resize((224, 224)).save(path / f"{row:03}.png")


def sentences(path):
    """Sentences of Python's manual, as JSON Lines of tokens."""
    from transformers import AutoTokenizer

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{40,150}\.", text)))[:_ROWS]
    tokenize = AutoTokenizer.from_pretrained(_SST2)
    rows = (
        tokenize(one, padding="max_length", truncation=True, max_length=_TOKENS) for one in found
    )
    path.write_text("".join(json.dumps(dict(row)) + "\n" for row in rows))


if __name__ == "__main__":
    makers = {
        f.__name__: f for f in (resnet50_real, resnet18_adam, distilbert, t5, photos, sentences)
    }
    for name in sys.argv[2:]:
        makers[Path(name).stem](Path(sys.argv[1], name))
