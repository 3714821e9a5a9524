"""The exceptions that graphpass raises."""


class GraphpassError(Exception):
    """The job could not be done. The message names the cause and the next step."""

    exit_code = 2


class ModelError(GraphpassError):
    """A model cannot be read, or is not well formed."""


class OptionError(GraphpassError):
    """An option or a feed does not fit the model."""


class OutputError(GraphpassError):
    """The output cannot be written where it was asked for."""


class NotApplicableError(GraphpassError):
    """The model is sound, but the rewrite does not apply to it."""

    exit_code = 1


class InternalError(Exception):
    """graphpass broke one of its own invariants; the input is not at fault."""
