"""Export all-MiniLM-L6-v2 as FOLDER/model, with 1,000 tokenised sentences as FOLDER/sentences.json.

The sentences are the first of Python's language reference. This downloads the model from Hugging
Face, and needs the environment of make_keras2_fixtures.py.
"""

import json
import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
import transformers
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from transformers.modeling_tf_pytorch_utils import load_pytorch_state_dict_in_tf2_model

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = [tf.TensorSpec([None, None], tf.int32, name) for name in ("input_ids", "attention_mask")]


def export(folder):
    model = transformers.TFBertModel(transformers.AutoConfig.from_pretrained(NAME))
    model(model.dummy_inputs)
    load_pytorch_state_dict_in_tf2_model(
        model, load_file(hf_hub_download(NAME, "model.safetensors")), allow_missing_keys=False
    )

    @tf.function(input_signature=TOKENS)
    def serve(input_ids, attention_mask):
        tokens = model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = tf.cast(attention_mask, tf.float32)[:, :, tf.newaxis]
        return {"embedding": tf.math.l2_normalize(tf.reduce_sum(tokens * kept, 1), 1)}

    root = tf.Module()
    root.kept = list(model.variables)
    tf.saved_model.save(root, folder / "model", serve)


def sentences():
    text = " ".join(" ".join(topics.values()).split())
    found = list(dict.fromkeys(re.findall(r"[A-Z][a-z]+ [a-z].*?\.(?= |$)", text)))[:1000]
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    return tokenizer(found, truncation=True, max_length=512)["input_ids"]


if __name__ == "__main__":
    export(Path(sys.argv[1]))
    Path(sys.argv[1], "sentences.json").write_text(json.dumps(sentences()))
