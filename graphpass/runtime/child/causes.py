"""Reducing TensorFlow's long error texts to their cause."""

import re

import tensorflow as tf

_MAX_LENGTH = 500
_NOISE = re.compile(
    r"Graph execution error:"
    r"|Detected at node .*"
    r"|<stack traces unavailable>"
    r"|in user code:"
    r"|^\s*File \".*"
    r"|\[Op:__inference.*?\]"
    r"|\{\{function_node \S+\}\}"
    r"|<unknown>:0: (error: )?"
    r"|(?s:(Original stack trace|Registered devices:|Stack trace for op definition|"
    r"\d+ successful operations|[^\n]*note: see current operation| in binary running on ).*)",
    re.MULTILINE,
)


def cause(error: BaseException) -> str:
    """One line that says what went wrong."""
    # A Session wraps the kernel's own error in one that adds Python stack traces.
    while isinstance(error, tf.errors.OpError) and isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    text = _NOISE.sub("", error.message if isinstance(error, tf.errors.OpError) else str(error))
    text = re.sub(r"\[*\{\{node (\S+?)\}\}\]*", r"(node \1)", " ".join(text.split()))
    if len(text) > _MAX_LENGTH:
        text = text[:_MAX_LENGTH] + "..."
    return f"{type(error).__name__}: {text}"
