"""Constants, placeholders, variables, and ops that make a tensor of a requested shape."""

from graphpass.analysis.shapes.constants import constant_fact
from graphpass.analysis.shapes.dims import divide_up, subtract
from graphpass.analysis.shapes.facts import MAX_ELEMENTS, SCALAR, Fact, shaped, vector
from graphpass.analysis.shapes.rules.layout import repeated
from graphpass.analysis.shapes.step import Rule, Step, each, like

# Up to this GraphDef version a placeholder's scalar shape meant an unknown one (array_ops.cc).
LAST_AMBIGUOUS_PRODUCER = 21


def declared(step: Step) -> Fact:
    return Fact(step.declared("shape"))


def placeholder(step: Step) -> Fact:
    fact = declared(step)
    return Fact() if fact == SCALAR and step.producer <= LAST_AMBIGUOUS_PRODUCER else fact


def legacy_variable(step: Step) -> Fact:
    """This op could never tell a scalar from an unknown shape (state_ops.cc)."""
    return Fact(declared(step).shape or None)


def assign(step: Step) -> Fact:
    return Fact(step.inputs[1].shape)


def number_range(step: Step) -> Fact:
    start, limit, delta = ((fact.value or (None,))[0] for fact in step.inputs)
    if not isinstance(delta, int):
        return shaped(None)
    if isinstance(start, int) and isinstance(limit, int):
        numbers = range(start, limit, delta)
        return vector(tuple(numbers)) if len(numbers) <= MAX_ELEMENTS else shaped(len(numbers))
    return shaped(divide_up(subtract(limit, start), delta) if delta > 0 else None)


RULES: dict[str, Rule] = {
    **each("Const HostConst", lambda step: constant_fact(step.node.attr("value"))),
    "Placeholder": placeholder,
    **each("PlaceholderV2 PlaceholderWithDefault TemporaryVariable VariableV2", declared),
    "Variable": legacy_variable,
    "VarHandleOp": lambda step: Fact((), element=declared(step)),
    "ReadVariableOp": lambda step: step.held(0),
    "Assign": assign,
    **each("AssignAdd AssignSub ScatterAdd ScatterSub ScatterUpdate", like(0)),
    **each("IsVariableInitialized VarIsInitializedOp", lambda step: SCALAR),
    "Fill": lambda step: repeated(step.sizes(0), step.inputs[1]),
    "Range": number_range,
    "LinSpace": lambda step: shaped(step.size(2)),
    **each(
        """Empty ParameterizedTruncatedNormal RandomStandardNormal RandomUniform RandomUniformInt
        StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform
        StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatelessRandomUniformInt
        StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
        StatelessTruncatedNormalV2 TruncatedNormal""",
        lambda step: Fact(step.sizes(0)),
    ),
    "StatelessRandomGetKeyCounter": lambda step: [shaped(1), shaped(2)],
    **each(
        "Multinomial StatelessMultinomial",
        lambda step: shaped(step.ranked(0, 2)[0], step.size(1)),
    ),
}
