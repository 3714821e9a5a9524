"""Target: what the machine that will serve the model cannot run."""

import re
from collections.abc import Iterator

from graphpass.analysis.needs_xla import is_grouped
from graphpass.analysis.op_support import kernel_obstacle
from graphpass.auditing.audited_graph import AuditedGraph
from graphpass.auditing.findings import Target
from graphpass.auditing.fusion import grouped_fusions, wrong_fusions
from graphpass.auditing.hit import Hit, Severity, at
from graphpass.auditing.rule import rule, transform
from graphpass.devices.hosts import REPLICA_ATTR
from graphpass.devices.pins import parse_pin
from graphpass.io.read import PROTO_NAMES
from graphpass.ir import ARG, Graph, Node
from graphpass.ir.marks import must_compile
from graphpass.messages.wording import listed
from graphpass.ops import Trait, has
from graphpass.ops.stablehlo.module import MAGIC, producer
from graphpass.schema import dtypes
from graphpass.schema.families import CALL_OPS, LAUNCH_OPS, is_tpu_op
from graphpass.schema.kernels import Device, casts, kernel_constraints
from graphpass.schema.ops import op_defs
from graphpass.schema.releases import releases, stablehlo_versions

# The tag sets that a server for each target is started with, the most specific first.
SERVING_TAGS: dict[Target, tuple[set[str], ...]] = {
    "cpu": ({"serve"},),
    "gpu": ({"serve", "gpu"}, {"serve"}),
    "tpu": ({"serve", "tpu"},),
}
# tensorflow/core/util/device_name_utils.cc, ParseFullName
_STREAMS = ("Infeed", "Outfeed")
# The newest XlaCallModule that each release 2.N and later takes (tf2xla/python/xla.py).
_MODULE_VERSIONS = {0: 5, 14: 8, 16: 9, 20: 10}
_OLDEST_MODULE = 4


def inferred_target(subject: AuditedGraph) -> Target:
    """By the tags, else by TPU ops, else by pins to a GPU."""
    tags = subject.meta.tags
    top = subject.meta.graph
    if "tpu" in tags or any(map(is_tpu_op, top.ops)) or any(map(is_tpu_op, subject.placed)):
        return "tpu"
    devices = {node.device for places in subject.placed.values() for _, node in places}
    on_gpu = any(pin and pin.kind == "GPU" for pin in map(parse_pin, devices))
    return "gpu" if on_gpu or "gpu" in tags else "cpu"


@rule("TGT001", "error", "Export the model with an op or a dtype that the target has a kernel for.")
def no_kernel(subject: AuditedGraph) -> Iterator[Hit]:
    """The target has no kernel for an op with these dtypes.

    A session refuses such a node in the top-level graph even if nothing uses it; in a function it
    fails the request. On a GPU an op may fall back to the CPU unless it is pinned, which in a
    function is a warning. A `Cast` is judged by its pair of types. Functions with
    `jit_compile=True` are judged by XLA's kernels, and TPU clusters by the TPU rules.
    """
    for op, places in subject.placed.items():
        if op == ARG or op not in op_defs() or op in subject.meta.functions or is_tpu_op(op):
            continue
        judged: dict[object, Hit | None] = {}
        for graph, node in places:
            kind = id(node.attrs), node.device, graph.name in subject.compiled
            if judged.get(kind, True) and not subject.in_cluster(node):
                judged[kind] = _kernel_fault(subject, graph, node)
                yield from filter(None, [judged[kind]])
    yield from _variables_on_gpus(subject) if subject.target == "gpu" else ()
    yield from _refused_dtypes(subject)


@rule("TGT002", "error", "Export the model with attributes that the CPU kernel accepts.")
def refused_by_kernel(subject: AuditedGraph) -> Iterator[Hit]:
    """A CPU kernel exists, and refuses the node's attributes.

    The model loads and then fails its first request. Channels-first layouts are the usual case:
    only builds with oneDNN turned on run some of them, so the result depends on the server.
    Dilations and strides that only oneDNN takes are warnings. So is a grouped convolution with a
    bias or a batch norm outside XLA: Grappler fuses the two into a kernel that has groups only with
    oneDNN.
    """
    ops = (
        *(op for op in subject.by_op if has(op, Trait.CHANNELS_LAST_ON_CPU)),
        "CollectiveReduceScatterV2",
    )
    if subject.target == "gpu" or subject.by_op.keys().isdisjoint(ops):
        return
    for graph, node in subject.running.nodes:
        if node.op not in ops or graph.name in subject.compiled or subject.in_cluster(node):
            continue
        layout = node.attr("data_format")
        if node.op == "CollectiveReduceScatterV2":
            fix = "Reduce with CollectiveReduceV2, and slice its result."
            yield at(graph, node, f"only NCCL implements {node.op}", fix=fix)
        elif isinstance(layout, str) and layout.startswith("NC"):
            message = f"the CPU kernel of {node.op} refuses data_format {layout}"
            yield at(graph, node, message, repair="nchw-to-nhwc")
        else:
            yield from _window_faults(graph, node)
    yield from _grouped(subject)


@rule("TGT003", "error", f"Run {transform('clear-devices')}.")
def absent_device(subject: AuditedGraph) -> Iterator[Hit]:
    """A node is pinned to a device that the target does not have.

    In the top-level graph loading fails with "Cannot assign a device". In a function it is a
    warning, as most loaders place softly there. So is a pin to a second CPU or GPU, which a server
    has only if it is set up so. Pins to the first CPU are harmless.
    """
    pinned = [place for places in subject.placed.values() for place in places if place[1].device]
    replicas = [parse_pin(node.device) for _, node in pinned if REPLICA_ATTR in node.attrs]
    jobs = {pin.job for pin in replicas if pin}
    serve = "Give the server that many devices, or convert the original with fewer replicas."
    clear = "clear-devices"
    remedy = (serve, "") if jobs else ("", clear)
    # A replicated cluster needs the cores of its topology anyway.
    cores = max((program.cores_needed for program in subject.tpu), default=1)
    for graph, node in pinned:
        pin = parse_pin(node.device)
        grave: Severity = "warning" if graph.name else "error"
        if pin is None:
            yield at(graph, node, f"its device {node.device} is malformed", grave, repair=clear)
        elif subject.in_cluster(node) or pin.kind == "TPU_REPLICATED_CORE":
            continue
        elif pin.kind.removeprefix("XLA_").partition("_")[0] not in _kinds(subject.target):
            message = f"is pinned to {node.device}, and the target is a {subject.target.upper()}"
            yield at(graph, node, message, grave, repair=clear)
        elif pin.job:
            meant = pin.job in jobs or subject.target == "tpu"
            message = f"is pinned to the job {pin.job}, which only a cluster of servers has"
            yield at(graph, node, message, "warning" if meant else grave, *remedy)
        elif (pin.number or 0) >= (cores if pin.kind == "TPU" else 1):
            message = f"is pinned to {pin.kind}:{pin.number}, so it needs {pin.number + 1} of them"
            yield at(graph, node, message, "warning", *remedy)


@rule("TGT004", "error", "Run `graphpass lower MODEL -o OUT`.")
def tpu_op_off_tpu(subject: AuditedGraph) -> Iterator[Hit]:
    """The model holds TPU ops, and the target is not a TPU.

    It may load, and then fails its first request with "No OpKernel was registered". A graph with
    infeed or outfeed was written for training on a TPU, and cannot be lowered.
    """
    ops = [op for op in subject.placed if is_tpu_op(op) and op not in subject.meta.functions]
    if subject.target == "tpu" or not ops:
        return
    message, fix = f"TPU ops cannot run on a {subject.target.upper()}", ""
    if any(op.startswith(_STREAMS) for op in ops):
        message += "; this is a TPU training graph, with infeed or outfeed"
        fix = "Export the model's inference function instead."
    yield from (at(g, node, message, fix=fix) for op in ops for g, node in subject.placed[op])


@rule("TGT005", "error", "Export with the tags that are wanted, or set `--saved_model_tags`.")
def tags_not_served(subject: AuditedGraph) -> Iterator[Hit]:
    """No MetaGraph has the tags that TF Serving looks for.

    Tags must match as a set: `serve` on a CPU, and `serve,tpu` in a TPU build. It is a warning
    where no `--target` was given and the model is not tagged for serving at all.
    """
    model, wanted = subject.model, SERVING_TAGS[subject.target]
    offered = [set(meta.tags) for meta in model.metagraphs]
    serving = next((m for m in model.metagraphs if "serve" in m.tags), model.metagraphs[0])
    if model.kind != "savedmodel" or subject.meta is not serving:
        return
    if not any(tags in offered for tags in wanted):
        found = " and ".join(",".join(meta.tags) or "no tags" for meta in model.metagraphs)
        message = f"TF Serving looks for the tags {','.join(sorted(wanted[-1]))}; found {found}"
        sure = subject.target_stated or set(serving.tags) == {"serve"}
        fix = ""
        if "tpu" in serving.tags and subject.target != "tpu":
            fix = "Run `graphpass lower MODEL -o OUT`."
        elif subject.target == "tpu" and not subject.clusters:
            fix = "Run `graphpass convert MODEL -o OUT --target tpu`."
        yield Hit(message, severity="error" if sure else "warning", fix=fix)


@rule("TGT006", "error", "Import the graph and export it as a SavedModel, with signatures.")
def not_a_saved_model(subject: AuditedGraph) -> Iterator[Hit]:
    """A file is named `saved_model.pb` and holds something else.

    Renaming a frozen graph does not make it a SavedModel: loaders find no MetaGraph in it.
    """
    proto, kind = subject.model.files.proto, subject.model.kind
    if proto is not None and proto.name in PROTO_NAMES and kind != "savedmodel":
        held = "GraphDef" if kind == "graphdef" else "MetaGraph"
        yield Hit(f"{proto.name} holds a bare {held}, not a SavedModel")


def _kinds(target: Target) -> tuple[str, ...]:
    return ("", "CPU", "COMPOSITE", target.upper())


@rule("TGT007", "error", "Convert the original again, or export it without `jit_compile=True`.")
def launch_under_xla(subject: AuditedGraph) -> Iterator[Hit]:
    """A function that XLA must compile launches a TPU cluster, a batch or a replica.

    Under `jit_compile=True` the whole function becomes one program for one device. XLA has no
    kernel for TPUPartitionedCall, BatchFunction or a cluster's frame, and cannot reach the copies
    of weights on other devices, so the first request fails.
    """
    ops = {*LAUNCH_OPS, "TPUReplicateMetadata", *CALL_OPS}
    if not subject.compiled:
        return
    for frame, node in subject.serving.runs(ops.__contains__):
        if node.op in CALL_OPS and REPLICA_ATTR not in node.attrs:
            continue
        for caller, call in frame.calls_above():
            if must_compile(call):
                what = "a replica's call" if node.op in CALL_OPS else node.op
                yield at(caller.graph, call, f"XLA must compile this call, which runs {what}")


def _is_module(node: Node) -> bool:
    return node.op == "XlaCallModule"


@rule("TGT008", "error", "Export the module again for the target's platform and release.")
def foreign_xla_module(subject: AuditedGraph) -> Iterator[Hit]:
    """An XlaCallModule was lowered for other platforms, or has a version that the target lacks.

    JAX lowers a function for the platforms that it is told, and the first request fails on any
    other. With `--target tpu`, a module outside a cluster runs on the CPU. A server with a GPU puts
    a module there unless it is pinned to the CPU. Each release also reads only a range of versions
    of StableHLO, and fails on another with "Cannot deserialize computation".
    """
    newest = max(v for since, v in _MODULE_VERSIONS.items() if since <= _minor(subject.runtime))
    on_tpu = {node for cluster in subject.tpu for _, node in cluster.body_where(_is_module)}
    for graph, node in subject.running.nodes if "XlaCallModule" in subject.by_op else ():
        if not _is_module(node):
            continue
        version, platforms = node.attr("version", 0), node.attr("platforms") or ()
        if not _OLDEST_MODULE <= version <= newest:
            message = (
                f"TensorFlow {subject.runtime or releases()[-1]} takes modules of the versions"
            )
            yield at(graph, node, f"{message} {_OLDEST_MODULE} to {newest}, and this has {version}")
        elif fault := _bytecode_fault(node, subject.runtime or releases()[-1]):
            yield at(graph, node, fault)
        pin = parse_pin(node.device)
        on_gpu = subject.target == "gpu" and not (pin and pin.kind == "CPU")
        device = "TPU" if node in on_tpu else "GPU" if on_gpu else "CPU"
        is_checked = platforms and "platform" not in (node.attr("disabled_checks") or ())
        names = ("CUDA", "ROCM") if device == "GPU" else (device,)
        if is_checked and not set(names) & set(platforms):
            lowered = f"the module was lowered for {listed(platforms)} only"
            fix = f"Export it for {names[0]} as well."
            if device == "CPU" and "TPU" in platforms:
                fix = "Export it for CPU as well, or run `graphpass convert MODEL -o OUT`."
            yield at(graph, node, f"{lowered}, and will run on a {device}", fix=fix)


def _bytecode_fault(node: Node, runtime: str) -> str:
    content, known = node.attrs["module"].s, stablehlo_versions(runtime)
    named = re.fullmatch(r"StableHLO_v(\d{1,4})\.(\d{1,4})\.(\d{1,4})", producer(content))
    if not (content.startswith(MAGIC) and named and known):
        return ""
    # A patch changes nothing that is written, so a reader takes those of its own minor version.
    if known[0][:2] <= (int(named[1]), int(named[2])) <= known[1][:2]:
        return ""
    oldest, newest = (".".join(map(str, version)) for version in known)
    has = ".".join(named.groups())
    return f"TensorFlow {runtime} reads StableHLO {oldest} to {newest}, and this module is {has}"


@rule("TGT010", "error", "Finish copying that version, or remove it.")
def newest_version_incomplete(subject: AuditedGraph) -> Iterator[Hit]:
    """In a folder of numbered versions, the one with the highest number holds no model.

    TF Serving picks that number without looking inside, and a server that starts on the folder
    loads nothing. Write a new version under another name, and then rename it.
    """
    files = subject.model.files
    if not (subject.first and files.given and files.folder and files.folder.name.isdecimal()):
        return
    if files.folder.parent.is_relative_to(files.given.absolute()) or files.packed:
        numbers = [int(p.name) for p in files.folder.parent.iterdir() if p.name.isdecimal()]
        if (newest := max(numbers)) > int(files.folder.name):
            yield Hit(f"TF Serving would load version {newest}, which has no saved_model.pb")


def _minor(runtime: str | None) -> int:
    return int((runtime or releases()[-1]).partition(".")[2])


@rule("TGT009", "error", "Rewrite the model so that the pattern does not appear.")
def wrong_fusion(subject: AuditedGraph) -> Iterator[Hit]:
    """TensorFlow fuses these ops into a kernel that computes something else.

    It does so on a CPU with oneDNN, which is the default on recent x86-64 machines, and nothing
    fails. A layer norm with constant weights, as in a frozen BERT, gets an epsilon of 0.001. Others
    are a norm with unusual axes or weights, a `Maximum` that is taken for a `LeakyRelu`, an
    activation with nearly the constants of GELU or hard swish, a `Pad` before a `Conv3D`, and a
    bias of a higher rank than its product.
    """
    for one in wrong_fusions(subject) if subject.target != "gpu" else ():
        if one.certain:
            yield at(one.graph, one.node, f"with oneDNN, {one.effect}", repair="unfuse")


def _grouped(subject: AuditedGraph) -> Iterator[Hit]:
    for one in grouped_fusions(subject):
        yield at(one.graph, one.node, one.effect, "warning", repair="unfuse-grouped-convs")
    for frame, node in subject.serving.runs("Conv3D".__eq__):
        if frame.graph.name not in subject.compiled and not subject.in_cluster(node):
            image, kernel = (subject.shapes.input(frame, node, slot).sizes for slot in (0, 1))
            if node.attr("data_format") == "NDHWC" and is_grouped(image, kernel):
                fix = "Compile it with `jit_compile=True`, as Keras does."
                yield at(frame.graph, node, "a grouped Conv3D needs oneDNN", "warning", fix)


def _window_faults(graph: Graph, node: Node) -> Iterator[Hit]:
    strides, window = node.attr("strides") or (1,), node.attr("ksize") or (1,)
    dilations = node.attr("dilations") or (1,)
    if {dilations[0], dilations[-1]} != {1}:
        yield at(graph, node, f"{node.op} cannot dilate the batch or the channels")
    elif (
        strides[0] != 1 or window[0] != 1 or (has(node.op, Trait.CONVOLUTION) and strides[-1] != 1)
    ):
        yield at(graph, node, f"{node.op} cannot slide over the batch or the channels")
    elif node.op == "DepthwiseConv2dNative" and len(set(strides[1:3])) > 1:
        yield at(graph, node, f"{node.op} with unequal strides needs oneDNN", "warning")
    elif node.op != "Conv2D" and set(node.attr("dilations") or (1,)) != {1}:
        yield at(graph, node, f"{node.op} with dilations needs oneDNN", "warning")


def _refused_dtypes(subject: AuditedGraph) -> Iterator[Hit]:
    """Python may call a function that no signature runs. One for a GPU's own ops is left alone."""
    meta = subject.meta
    exported = meta.with_callees(meta.source.object_graph_def.concrete_functions)
    idle = (name for name in exported if name not in subject.running.paths)
    faults: dict[object, str] = {}
    for name in idle if subject.target == "cpu" else ():
        for node in () if name in subject.compiled else meta.functions[name].nodes.values():
            if node.op != ARG and node.kind not in faults:
                faults[node.kind] = _mismatch(node, "CPU") * bool(
                    kernel_constraints("CPU", node.op)
                )
            if fault := faults.get(node.kind):
                message = f"{fault}, in a function that no signature runs"
                yield at(meta.functions[name], node, message, "warning")


def _variables_on_gpus(subject: AuditedGraph) -> Iterator[Hit]:
    """A handle inside a function names the variable of the device that its call is pinned to."""
    for frame, node in subject.serving.runs("VarHandleOp".__eq__):
        devices = (call.device for _, call in frame.calls_above() if call.device)
        pin = None if node.device else parse_pin(next(devices, ""))
        if pin and pin.kind == "GPU" and (fault := _mismatch(node, "GPU")):
            fix = "Convert the original again, or keep this variable on the host."
            yield at(frame.graph, node, f"{fault}, on which its function is called", "warning", fix)


def _kernel_fault(subject: AuditedGraph, graph: Graph, node: Node) -> Hit | None:
    on_cpu = _mismatch(node, "CPU")
    if graph.name in subject.compiled:
        if subject.clusters or subject.meta.callees(node):
            return None
        fault = _mismatch(node, "XLA_CPU")
        # XLA's kernels for a GPU are not in the table, and are nearly those for a CPU.
        sure = subject.target != "gpu" and not kernel_constraints("XLA_CPU", node.op)
        fix = "Export the function without `jit_compile=True`, or move the op out of it."
        return at(graph, node, fault, "error" if sure else "warning", fix) if fault else None
    pin = parse_pin(node.device)
    if subject.target == "gpu" and (on_cpu or (pin and pin.kind == "GPU")):
        on_gpu = _mismatch(node, "GPU")
        if not on_gpu:
            return None
        if not on_cpu:
            message = f"{on_gpu}, to which it is pinned"
            grave: Severity = "warning" if graph.name else "error"
            return at(graph, node, message, grave, repair="clear-devices")
        return at(graph, node, f"{on_gpu}, nor one for the CPU")
    if not on_cpu:
        return None
    fix = repair = ""
    if node.op.startswith("CudnnRNN"):
        fix = (
            "Export the RNN with `use_cudnn=False` or on a machine with no GPU, or serve on a GPU."
        )
    elif {dtypes.FLOAT16, dtypes.BFLOAT16} & node.types.dtypes:
        repair = "to-float32" if kernel_constraints("CPU", node.op) else ""
    return at(graph, node, on_cpu, fix=fix, repair=repair)


def _mismatch(node: Node, device: Device) -> str:
    reason = kernel_obstacle(node, device)
    if reason is None and node.op == "Cast":
        types = [dtypes.base(node.attr(key, 0)) for key in ("SrcT", "DstT")]
        pair = " to ".join(map(dtypes.name, types))
        if not casts(*types, compiled=device == "XLA_CPU"):
            return f"no kernel casts {pair}"
        is_cut = device == "XLA_CPU" and node.attr("Truncate") and types[0] != types[1]
        if is_cut and not dtypes.FLOATS.issuperset(types):
            return f"XLA cannot cast {pair} with Truncate"
    return "" if reason is None else reason.detail
