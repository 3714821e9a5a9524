"""The options that commands share, each declared once: its keyword, flag, default and help.

A value reaches the options' dataclass, such as `ConvertOptions`, in the field of its own name.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

from graphpass.api import values
from graphpass.api.keywords import Flag
from graphpass.api.values import Feed, Names, OptionalPath, Progress, Shapes, Sizes
from graphpass.verification.options import DEFAULT_TIMEOUT


class Selecting(TypedDict, total=False):
    tags: Annotated[
        Names,
        Flag("The MetaGraph to use, where there are several.", "A,B", parse=values.comma_separated),
    ]
    signature: Annotated[
        Names,
        Flag("A signature to use. Default: all.", "NAME", repeats=True, field="signatures"),
    ]
    inputs: Annotated[
        Names,
        Flag(
            "Tensors to feed, without signatures. Default: placeholders.",
            "A:0,B:0",
            repeats=True,
            parse=values.comma_separated,
        ),
    ]
    outputs: Annotated[
        Names,
        Flag(
            "Tensors to fetch, without signatures. Default: sinks.",
            "A:0,B:0",
            repeats=True,
            parse=values.comma_separated,
        ),
    ]


class Listing(TypedDict, total=False):
    tensors: Annotated[
        str | None,
        Flag("List the tensors with this in their names; * and ? are wildcards.", "PATTERN"),
    ]


class Feeding(TypedDict, total=False):
    feed: Annotated[
        Feed,
        Flag(
            "Real data: .npz, .npy, CSV, JSON, TFRecord, text, or a folder of pictures.",
            "PATH",
            repeats=True,
            parse=values.feeds,
            field="feeds",
        ),
    ]
    shape: Annotated[
        Shapes,
        Flag(
            "The shape to test an input with.",
            "NAME=4,224,224,3",
            repeats=True,
            parse=values.shapes,
            field="shapes",
        ),
    ]
    test_batches: Annotated[
        Sizes | None, Flag("The batch sizes to test with.", "1,4", parse=values.test_batches)
    ]
    pixel_range: Annotated[
        str | tuple[float, float] | None,
        Flag("Black and white, for fed pictures. Default: 0,255.", "0,1", parse=values.pixel_range),
    ]


class Gating(TypedDict, total=False):
    min_agreement: Annotated[
        float | None,
        Flag(
            "The share of rows that must keep their top class. Default: 0.99 of a --feed.",
            "FRACTION",
            type=float,
        ),
    ]
    max_error: Annotated[
        float | None, Flag("The largest error that any output may have.", type=float)
    ]


class Extending(TypedDict, total=False):
    op_library: Annotated[
        Names,
        Flag(
            "A package, such as tensorflow_text, or a .so file with the model's custom ops.",
            "NAME_OR_PATH",
            repeats=True,
        ),
    ]


class Opening(Extending, total=False):
    trust: Annotated[
        bool,
        Flag(
            "Allow a model that holds code, or can use files, Python or the network.",
            type=bool,
            default=False,
        ),
    ]


class Running(Opening, total=False):
    timeout: Annotated[
        float,
        Flag(
            "The deadline for each load and request. Default: 300.",
            "SECONDS",
            type=float,
            default=DEFAULT_TIMEOUT,
        ),
    ]
    progress: Annotated[Progress, Flag("Called with the name of each slow step.", type=None)]


class Comparing(Running, total=False):
    rtol: Annotated[float | None, Flag("Relative tolerance. Default: by dtype.", type=float)]
    atol: Annotated[
        float | None,
        Flag("Absolute tolerance. Default: by dtype and the output's scale.", type=float),
    ]


class Proving(TypedDict, total=False):
    prove_only: Annotated[
        bool, Flag("Execute nothing, and succeed only on a proof.", type=bool, default=False)
    ]
    strict: Annotated[bool, Flag("Fail on the verdict weak.", type=bool, default=False)]


class Connecting(TypedDict, total=False):
    master: Annotated[
        str | None, Flag("Run the new model on your own cluster.", "grpc://HOST:PORT")
    ]


class Writing(TypedDict, total=False):
    output: Annotated[
        OptionalPath, Flag("Where to write the new model.", "OUT", required="-o", parse=Path)
    ]
    force: Annotated[bool, Flag("Replace OUT if it exists.", type=bool, default=False)]


class Checking(TypedDict, total=False):
    verify: Annotated[
        bool, Flag("Prove the models equal, and run both. Default: yes.", type=bool, default=True)
    ]
    report: Annotated[
        OptionalPath,
        Flag("Write what was done, the diff and the checks as one page.", "FILE.html", parse=Path),
    ]


class Rehearsing(TypedDict, total=False):
    rehearse: Annotated[
        bool,
        Flag("Also serve the result on a simulated TPU host first.", type=bool, default=False),
    ]


class WarmingUp(TypedDict, total=False):
    warmup: Annotated[
        bool,
        Flag(
            "Write TF Serving's warm-up requests for each batch size and bucket.",
            type=bool,
            default=False,
        ),
    ]


class Placing(TypedDict, total=False):
    target: Annotated[
        str, Flag("The kind of device. Default: tpu.", type=("tpu", "cpu", "gpu"), default="tpu")
    ]
    function: Annotated[
        Names,
        Flag("Place only this function's nodes.", "ALIAS_OR_NAME", repeats=True, field="functions"),
    ]
    keep_on_host: Annotated[
        Names, Flag("Leave out nodes by op, name, scope, glob or regex.", "PATTERN", repeats=True)
    ]
    min_share: Annotated[
        float,
        Flag(
            "Refuse unless this share of the work is placed, such as 0.8.",
            "FRACTION",
            type=float,
            default=0.0,
        ),
    ]
    soft_placement: Annotated[
        bool,
        Flag("Run unsupported ops on the host from within one cluster.", type=bool, default=False),
    ]
    converter_options: Annotated[
        OptionalPath, Flag("Options for the Cloud TPU Inference Converter.", "TEXT_OR_FILE")
    ]


class Replicating(TypedDict, total=False):
    replicas: Annotated[
        int | None, Flag("Split each batch over N copies of each cluster.", "N", type=int)
    ]
    batch_axis: Annotated[
        Mapping[str, int | str | None] | Names,
        Flag(
            "Where an input has its batch. Default: axis 0.",
            "NAME=AXIS|none",
            repeats=True,
            parse=values.batch_axes,
            field="batch_axes",
        ),
    ]
    topology: Annotated[
        OptionalPath, Flag("A TPU slice, such as v5e-8, or a file with a TopologyProto.", "T")
    ]
    device_assignment: Annotated[
        OptionalPath, Flag("The replicas' cores, as `graphpass assign` writes them.", "FILE")
    ]
    cores_per_replica: Annotated[
        int | None, Flag("TPU cores for each replica. Default: 1.", "K", type=int)
    ]
    shard: Annotated[
        Mapping[str, int] | Names,
        Flag(
            "Split weights over a replica's cores. Default: the large ones.",
            "PATTERN:DIM",
            repeats=True,
            parse=values.shards,
            field="shards",
        ),
    ]
    tpu_metadata: Annotated[
        Mapping[str, Any] | Names,
        Flag(
            "Set an attribute of TPUReplicateMetadata.",
            "KEY=VALUE",
            repeats=True,
            parse=values.tpu_metadata,
        ),
    ]
    devices: Annotated[
        Names,
        Flag(
            "The replicas' CPUs, GPUs or worker tasks.",
            "D1,D2",
            repeats=True,
            parse=values.device_names,
        ),
    ]
    collectives: Annotated[
        bool, Flag("Join CPU or GPU replicas with collective ops.", type=bool, default=False)
    ]


class Queueing(TypedDict, total=False):
    batch_sizes: Annotated[
        Sizes | None,
        Flag(
            "Join concurrent requests into batches, padded to these sizes.",
            "1,8,32",
            parse=values.batch_sizes,
            field="sizes",
        ),
    ]
    batch_timeout_micros: Annotated[
        int | None,
        Flag(
            "How long a batch waits to fill. Default: 5000.", "N", type=int, field="timeout_micros"
        ),
    ]
    batch_threads: Annotated[
        int | None, Flag("Batches that run at once. Default: 4.", "N", type=int, field="threads")
    ]
    batch_queue: Annotated[
        int | None, Flag("Batches that may wait. Default: 256.", "N", type=int, field="queue")
    ]


class Batching(Queueing, total=False):
    length_buckets: Annotated[
        Sizes | None,
        Flag(
            "Pad each input's open length up to one of these, and cut results back.",
            "32,128,512",
            parse=values.length_buckets,
        ),
    ]
    pad: Annotated[
        Mapping[str, Any] | Names,
        Flag("An input's padding. Default: 0.", "NAME=VALUE", repeats=True, parse=values.paddings),
    ]


class Narrowing(TypedDict, total=False):
    bfloat16: Annotated[bool | None, Flag("Compute in bfloat16. Default: no.", type=bool)]
    keep_float32: Annotated[Names, Flag("Leave more nodes in float32.", "PATTERN", repeats=True)]


class Optimizing(TypedDict, total=False):
    weights: Annotated[
        str | None,
        Flag("Store large weights narrow, and widen them at load.", type=("float16", "int8")),
    ]
    bfloat16: Annotated[
        bool | None,
        Flag("Try bfloat16 for latency. Default: with --weights or a gate.", type=bool),
    ]


class Planning(Placing, Replicating, Batching, Narrowing, Selecting, total=False):
    """All that decides a plan."""
