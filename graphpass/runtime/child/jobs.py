"""The jobs that a child accepts, and the model that it keeps between them."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from graphpass.runtime.child import (
    compilers,
    keras_export,
    libraries,
    meter,
    objects,
    session,
    tracing,
)
from graphpass.runtime.failures import ChildError, refusal
from graphpass.runtime.runner import Program
from graphpass.runtime.wire import Message, Value, join_values, split_values

_RETRIES = 8


class Jobs:
    """Answers requests in order."""

    def __init__(self) -> None:
        self._model: Any = None
        self._as_served = False
        self._meter: meter.Meter | None = None

    def answer(self, request: Message) -> Message:
        """The reply to `request`; a failure is a reply with an "error" field."""
        try:
            return self._do(request)
        except ChildError as error:
            return Message(error.fields())
        except tf.errors.CancelledError as error:
            return Message(_refusal(self._behind(error, request)).fields())
        except Exception as error:  # TensorFlow reports a bad model with every kind of exception.
            return Message(_refusal(error).fields())

    def _behind(self, cancelled: Exception, request: Message) -> Exception:
        """An op that fails cancels the others, and which is reported is a race, so ask again."""
        for _ in range(_RETRIES):
            try:
                self._do(request)
            except tf.errors.CancelledError:
                continue
            except Exception as error:
                return error
            break
        return cancelled

    def _do(self, request: Message) -> Message:
        fields, values = request.fields, request.values
        match fields["job"]:
            case "load":
                program = Program(**fields["program"])
                self._as_served = program.as_served
                if fields["loader"] == "v1":
                    self._meter = meter.Meter(program.threads) if program.threads else None
                    self._model = session.load(program, fields["timeout"])
                    if self._meter:
                        self._meter.loaded()
                else:
                    self._model = objects.load(program)
            case "run" | "call":
                return Message({}, self._serve(fields, values))
            case "together":
                with ThreadPoolExecutor(fields["threads"]) as pool:
                    feeds = split_values(values, fields["count"])
                    answers = list(pool.map(partial(self._serve, fields["request"]), feeds))
                return Message({}, join_values(answers))
            case "trace":
                return Message({"devices": session.trace(self._model, values, fields["fetches"])})
            case "timed" if self._meter:
                asked = values, fields["fetches"], fields["seconds"]
                return Message(self._meter.timed(self._model, *asked))
            case "steps":
                return Message({"steps": meter.steps(self._model, values, fields["fetches"])})
            case "table_keys" | "table_values":
                keys, held = session.table_items(self._model, fields["tables"], fields["limit"])
                return Message({}, keys if fields["job"] == "table_keys" else held)
            case "keras":
                libraries.load(fields["op_libraries"])
                paths = Path(fields["path"]), Path(fields["output"])
                keras_export.export(*paths, trust=fields["trust"], keys=fields["keys"])
            case "function":
                libraries.load(fields["op_libraries"])
                tracing.export(fields["request"], Path(fields["output"]))
            case "bridge":
                compilers.bridge(values["graph"].array.item(), fields["cores"])
            case "xla":
                graph = values["graph"].array.item()
                hlo = compilers.lower_to_xla(graph, fields["inputs"], fields["outputs"])
                return Message({}, {"hlo": Value("string", np.array(hlo, object))})
            case job:
                raise ValueError(f"no such job: {job}")
        return Message({})

    def _serve(self, request: Mapping[str, Any], feed: Mapping[str, Value]) -> dict[str, Value]:
        if "signature" in request:
            return objects.call(self._model, request["signature"], feed)
        return session.run(self._model, feed, request["fetches"], as_served=self._as_served)


def _refusal(error: BaseException) -> ChildError:
    # A Session wraps the kernel's own error in one that adds Python stack traces.
    while isinstance(error, tf.errors.OpError) and type(error.__context__) is type(error):
        error = error.__context__ or error
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    return refusal(type(error).__name__, text)
