import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Where libtpu is installed, JAX would otherwise look for a TPU.
os.environ["JAX_PLATFORMS"] = "cpu"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def tf():
    """TensorFlow, imported once per worker."""
    import tensorflow

    # A context that first starts inside a Graph has no soft placement, for all later tests.
    tensorflow.constant(0)
    return tensorflow


@pytest.fixture(scope="session")
def sentiment():
    return ROOT / "testdata" / "sentiment"


# Tests over the public models use `each_model` and `corpus_path` from tests/corpus.py.
