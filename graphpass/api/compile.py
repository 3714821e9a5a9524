"""`graphpass.compile`."""

import os

from graphpass.api.keywords import Feed, Names, Progress, Shapes, Sizes, selection_of
from graphpass.api.load import ModelSource, blames_malformed, load
from graphpass.api.verify import verify_options
from graphpass.compilation import DEFAULT_TIMEOUT, Compilation, compile_model, target_of
from graphpass.devices.topology import load_topology


@blames_malformed
def compile(
    model: ModelSource,
    *,
    topology: str | os.PathLike[str],
    generation: str | None = None,
    find_max_batch: bool = False,
    tags: Names = None,
    signature: Names = None,
    inputs: Names = None,
    outputs: Names = None,
    feed: Feed = None,
    shape: Shapes = None,
    test_batches: Sizes | None = None,
    trust: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress = None,
) -> Compilation:
    """Compile a TPU model's clusters with Google's TPU compiler, in child processes, with no TPU.

    `topology` is a slice name, or a file with a TopologyProto, which also needs `generation`.
    A cluster that does not compile or fit is a verdict, not an exception. Raises `GraphpassError`
    for options that do not fit, without the extra `tpu-compiler`, and, unless `trust` is set,
    when shapes can be found only by running a model that could reach outside itself.
    """
    mesh = load_topology(topology)
    target = target_of(mesh, generation)
    selection = selection_of(tags, signature, inputs, outputs)
    options = verify_options(selection, feed, shape, test_batches, None, None, trust, timeout)
    show = progress or (lambda _: None)
    return compile_model(
        load(model), mesh, target, options, find_max_batch=find_max_batch, progress=show
    )
