"""The corpus of public models, which lives outside this repository.

It is a folder with a manifest.json, named by GRAPHPASS_CORPUS or found beside the checkout.
"""

import json
import os
from pathlib import Path
from typing import Any

_BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "corpus"
CORPUS = Path(os.environ.get("GRAPHPASS_CORPUS", _BESIDE_CHECKOUT))


def manifest() -> list[dict[str, Any]]:
    """One entry for each model; empty where the corpus is absent."""
    path = CORPUS / "manifest.json"
    return json.loads(path.read_text()) if path.exists() else []
