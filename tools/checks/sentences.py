"""Send real sentences from 8 threads to MiniLM, converted with buckets and batching.

python -m tools.checks.sentences FOLDER, where minilm.py has written FOLDER. The converted
model runs on the simulated TPU host, and stock TensorFlow answers with the original, one by one.
It fails on a wrong answer, or on more programs than there are pairs of a size and a bucket.
"""

import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import graphpass
from graphpass.analysis.selection import Selection
from graphpass.rehearsal.hosts import host_for
from graphpass.runtime import Value
from graphpass.runtime.tpu_host.process import TpuHost
from graphpass.verification.running import sides
from graphpass.verification.running.subject import loaded

SIZES, BUCKETS, THREADS = (1, 4, 8), (32, 128, 512), 8
_TOLERANCE, _SECONDS = 1e-5, 3600


def request(ids):
    arrays = {"input_ids": [ids], "attention_mask": [[1] * len(ids)]}
    return {key: Value("int32", np.array(rows, np.int32)) for key, rows in arrays.items()}


def main(folder):
    sentences = json.loads((folder / "sentences.json").read_text())
    feeds = list(map(request, sentences))
    original = sides.selected(graphpass.load(folder / "model"), Selection())
    with loaded(original, "v1", _SECONDS) as model:
        wanted = [model.answer("serving_default", feed) for feed in feeds]
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        options = {"batch_sizes": SIZES, "length_buckets": BUCKETS, "prove_only": True}
        graphpass.convert(folder / "model", output=out, **options)
        served = sides.selected(graphpass.load(out), Selection())
        with (
            TpuHost(host_for(served.meta).serialize(), _SECONDS) as host,
            loaded(replace(served, host=host, folder=out), "v1", _SECONDS) as model,
        ):
            found = model.answer_together("serving_default", feeds, THREADS)
    pairs = zip(wanted, found, strict=True)
    errors = [np.abs(a["embedding"].array - b["embedding"].array).max() for a, b in pairs]
    right = sum(error <= _TOLERANCE for error in errors)
    programs = len({launch.program for launch in host.launches})
    lengths = {len(ids) for ids in sentences}
    print(f"{right} of {len(feeds)} sentences are answered alike; largest error {max(errors):.2g}")
    print(f"they have {len(lengths)} lengths, from {min(lengths)} to {max(lengths)} tokens")
    print(f"{len(host.launches)} batches ran on a simulated TPU host, in {programs} programs")
    return right == len(feeds) and programs <= len(SIZES) * len(BUCKETS)


if __name__ == "__main__":
    sys.exit(0 if main(Path(sys.argv[1])) else 1)
