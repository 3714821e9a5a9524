"""The v1 loader: a Session over the top-level graph, which is what TF Serving runs."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import config_pb2

from graphpass.runtime.child import libraries
from graphpass.runtime.child.values import holds_data, to_array, to_value
from graphpass.runtime.runner import Program
from graphpass.runtime.wire import Value

v1 = tf.compat.v1

_CONNECT_SECONDS = 20.0
# These may stand on either side of a device boundary, so they say nothing of where work is done.
_PASSING_OPS = ("_", "Identity", "NoOp", "Const", "VarHandleOp", "ReadVariableOp")


def load(program: Program, timeout: float) -> Any:
    """A session in which the program is restored and initialised."""
    libraries.load(program.op_libraries)
    config = v1.ConfigProto(allow_soft_placement=True, device_count={"CPU": program.cpus})
    config.intra_op_parallelism_threads = config.inter_op_parallelism_threads = program.threads
    rewrites = config.graph_options.rewrite_options
    if not program.as_served:
        rewrites.remapping = rewrites.OFF
    if program.master:
        _require_workers(program.master, min(timeout / 2, _CONNECT_SECONDS))
        # Otherwise restoring would overwrite the variables of whatever the cluster is serving.
        config.isolate_session_state = True
        config.ClearField("device_count")
    session = v1.Session(program.master, tf.Graph(), config)
    with session.graph.as_default():
        if program.kind == "savedmodel":
            v1.saved_model.loader.load(session, program.tags, program.path)
        elif program.kind == "metagraph":
            _restore_meta_graph(session, program)
        else:
            tf.import_graph_def(v1.GraphDef.FromString(Path(program.path).read_bytes()), name="")
    if program.initializers:
        operations = [session.graph.get_operation_by_name(name) for name in program.initializers]
        session.run(operations, dict(program.assets))
    return session


def run(
    session: Any, feed: Mapping[str, Value], fetches: Sequence[str], *, as_served: bool
) -> dict[str, Value]:
    """Fetch tensors by name, leaving out handles, which hold no data."""
    tensors = {name: session.graph.get_tensor_by_name(name) for name in fetches}
    tensors = {name: tensor for name, tensor in tensors.items() if holds_data(tensor.dtype)}
    for name, value in feed.items():
        # A Session would cast the feed, and so hide an input whose dtype has changed.
        expected = session.graph.get_tensor_by_name(name).dtype.base_dtype.name
        if expected != value.dtype:
            raise TypeError(f"{name} takes {expected}, not {value.dtype}")
    arrays = {name: to_array(value) for name, value in feed.items()}
    if as_served and not tensors.keys().isdisjoint(feed):
        # `Session.run` answers a fetch of a fed tensor itself, which the C++ session refuses.
        fetched = _callable(session, tuple(arrays), tuple(tensors))(*arrays.values())
        results = dict(zip(tensors, fetched, strict=True))
    else:
        results = session.run(tensors, arrays)
    return {name: to_value(tensors[name].dtype, result) for name, result in results.items()}


def trace(session: Any, feed: Mapping[str, Value], fetches: Sequence[str]) -> dict[str, str]:
    """Run a request, and return the device of each op that computed something."""
    metadata = v1.RunMetadata()
    # A master collects its workers' traces at no lower level.
    options = v1.RunOptions(trace_level="FULL_TRACE" if session.sess_str else "SOFTWARE_TRACE")
    arrays = {name: to_array(value) for name, value in feed.items()}
    session.run(list(fetches), arrays, options=options, run_metadata=metadata)
    return {
        node.node_name: device.device
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        if not node.timeline_label.partition(" = ")[2].startswith(_PASSING_OPS)
    }


def table_items(
    session: Any, tables: Sequence[str], limit: int
) -> tuple[dict[str, Value], dict[str, Value]]:
    """An even sample of each table's sorted keys, and their values, however it was filled."""
    found, held = {}, {}
    for name in tables:
        table = session.graph.get_operation_by_name(name)
        try:
            with session.graph.as_default():
                exported = tf.raw_ops.LookupTableExportV2(
                    table_handle=table.outputs[0],
                    Tkeys=table.get_attr("key_dtype"),
                    Tvalues=table.get_attr("value_dtype"),
                )
            keys, values = session.run(list(exported))
        except (tf.errors.OpError, TypeError, ValueError):
            # An empty or old-style table cannot list its keys; the feeds then do without them.
            continue
        _, places = np.unique(keys, return_index=True)
        places = places[:: 1 + len(places) // limit]
        found[name] = to_value(exported[0].dtype, keys.ravel()[places])
        if len(values) == keys.size:
            held[name] = to_value(exported[1].dtype, values[places])
    return found, held


@cache
def _callable(session: Any, fed: tuple[str, ...], fetched: tuple[str, ...]) -> Any:
    return session._make_callable_from_options(config_pb2.CallableOptions(feed=fed, fetch=fetched))


def _require_workers(master: str, seconds: float) -> None:
    """A new session waits without end for a worker that is down, so ask with a deadline first."""
    config = v1.ConfigProto(operation_timeout_in_ms=max(int(seconds * 1000), 1))
    try:
        with v1.Session(master, tf.Graph(), config) as probe:
            probe.list_devices()
    except (tf.errors.DeadlineExceededError, tf.errors.UnavailableError) as error:
        message = f"the master or one of its workers did not answer within {seconds:g} s"
        raise ConnectionError(message) from error


def _restore_meta_graph(session: Any, program: Program) -> None:
    # `import_meta_graph` also rebuilds Python objects from collections, and fails on old files.
    meta_graph = v1.MetaGraphDef.FromString(Path(program.path).read_bytes())
    tf.import_graph_def(meta_graph.graph_def, name="")
    saver = meta_graph.saver_def
    if program.checkpoint is not None and saver.restore_op_name:
        session.run(saver.restore_op_name, {saver.filename_tensor_name: program.checkpoint})
