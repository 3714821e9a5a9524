"""`graphpass.rehearse`."""

from pathlib import Path
from typing import Unpack

from graphpass.api import options
from graphpass.api.keywords import Keywords, takes_keywords
from graphpass.api.load import ModelSource, blames_malformed, loaded
from graphpass.api.typed import verify_options
from graphpass.api.values import OptionalPath, Progress
from graphpass.devices.topology import load_topology
from graphpass.ir import Model
from graphpass.rehearsal.rehearse import rehearse_model
from graphpass.rehearsal.result import Rehearsal
from graphpass.runtime.tpu_host.install import install


class RehearseKeywords(options.Selecting, options.Feeding, options.Comparing, total=False):
    pass


@takes_keywords
@blames_malformed
def rehearse(
    model: ModelSource,
    *,
    against: ModelSource | None = None,
    topology: OptionalPath = None,
    **given: Unpack[RehearseKeywords],
) -> Rehearsal:
    """Serve a TPU model on a simulated TPU host, and compare its answers with those of `against`.

    Without `against` they are compared with the lowered model's. `topology` is the host to
    simulate, by default the model's own. A failed or wrong request is a verdict, not an exception.
    Raises `GraphpassError` as `verify` does, and until `install_tpu_host` has been called once.
    """
    return rehearse_model(
        loaded(model, given),
        None if against is None else loaded(against, given),
        verify_options(Keywords(RehearseKeywords, given)),
        topology=None if topology is None else load_topology(topology),
        on_disk=not isinstance(model, Model),
        progress=given.get("progress") or (lambda _: None),
    )


def install_tpu_host(*, progress: Progress = None) -> Path:
    """Download TensorFlow's TPU runtime and build the simulated host, unless that is done.

    Returns its folder, in the user's cache. Raises `GraphpassError`.
    """
    return install(progress or (lambda _: None))
