"""Write the models of testdata/ that Keras 2 makes, tiny and with seeded weights.

It needs an environment of its own: pip install tensorflow==2.20.0 tf-keras 'transformers<5'
"""

import os
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
import transformers

TESTDATA = Path(__file__).resolve().parent.parent / "testdata"
TOKENS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")]


def save(name, model, serve):
    """Only the variables are tracked, as each Keras layer would add its own traces."""
    model(model.dummy_inputs)
    root = tf.Module()
    root.kept = list(model.variables)
    signature = tf.function(serve, input_signature=TOKENS)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, TESTDATA / name, signature, options)
    (TESTDATA / name / "fingerprint.pb").unlink()


def encoder():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(
        100, num_hidden_layers=1, max_position_embeddings=64, initializer_range=0.3, **sizes
    )
    model = transformers.TFBertModel(config, add_pooling_layer=False)

    def serve(input_ids, attention_mask):
        tokens = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = tf.cast(attention_mask, tf.float32)[:, :, tf.newaxis]
        mean = tf.math.divide_no_nan(tf.reduce_sum(tokens * kept, 1), tf.reduce_sum(kept, 1))
        return {"embedding": mean, "tokens": tokens}

    save("encoder", model, serve)


def generator():
    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.GPT2Config(100, 64, 16, 1, 2, initializer_range=0.3, **ends)
    model = transformers.TFGPT2LMHeadModel(config)

    def serve(input_ids, attention_mask):
        found = model.generate(input_ids, attention_mask=attention_mask, max_new_tokens=6)
        return {"sequences": found}

    save("generator", model, serve)


def shapes():
    """A classifier of 8 by 8 pictures, saved as Keras 2 does it, with its optimiser."""
    layers = tf.keras.layers
    x = tf.keras.Input((8, 8, 3), name="x")
    hidden = layers.Conv2D(6, 3, activation="tanh", name="conv")(x)
    pooled = layers.GlobalAveragePooling2D(name="pool")(hidden)
    model = tf.keras.Model(
        x, layers.Dense(4, activation="softmax", name="y")(pooled), name="shapes"
    )
    model.compile("adam", "sparse_categorical_crossentropy")
    model.train_on_batch(tf.random.normal([4, 8, 8, 3]), tf.range(4))
    model.save(TESTDATA / "shapes")
    (TESTDATA / "shapes" / "fingerprint.pb").unlink()
    (TESTDATA / "shapes.txt").write_text("circle\nsquare\nstar\ntriangle\n")


if __name__ == "__main__":
    tf.keras.utils.set_random_seed(0)
    encoder()
    generator()
    tf.keras.utils.set_random_seed(7)
    shapes()
