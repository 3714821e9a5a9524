"""The jobs that a child accepts, and the model that it keeps between them."""

from typing import Any

import numpy as np

from graphpass.runtime.child import compilers, objects, session
from graphpass.runtime.child.causes import cause
from graphpass.runtime.runner import Program
from graphpass.runtime.wire import Message, Value


class Jobs:
    """Answers requests in order."""

    def __init__(self) -> None:
        self._model: Any = None

    def answer(self, request: Message) -> Message:
        """The reply to `request`; a failure is a reply with an "error" field."""
        try:
            return self._do(request)
        except Exception as error:  # TensorFlow reports a bad model with every kind of exception.
            return Message({"error": cause(error)})

    def _do(self, request: Message) -> Message:
        fields, values = request.fields, request.values
        match fields["job"]:
            case "load":
                load = session.load if fields["loader"] == "v1" else objects.load
                self._model = load(Program(**fields["program"]))
            case "run":
                return Message({}, session.run(self._model, values, fields["fetches"]))
            case "call":
                return Message({}, objects.call(self._model, fields["signature"], values))
            case "table_keys":
                keys = session.table_keys(self._model, fields["tables"], fields["limit"])
                return Message({}, keys)
            case "digests":
                return Message({"digests": session.digests(self._model, fields["variables"])})
            case "bridge":
                compilers.bridge(values["graph"].array.item(), fields["cores"])
            case "xla":
                graph = values["graph"].array.item()
                hlo = compilers.lower_to_xla(graph, fields["inputs"], fields["outputs"])
                return Message({}, {"hlo": Value("string", np.array(hlo, object))})
            case job:
                raise ValueError(f"no such job: {job}")
        return Message({})
