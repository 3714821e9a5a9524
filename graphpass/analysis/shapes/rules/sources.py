"""Constants, placeholders, variables, and ops that make a tensor of a requested shape."""

from graphpass.analysis.shapes.constants import constant_fact
from graphpass.analysis.shapes.dims import divide_up, subtract
from graphpass.analysis.shapes.facts import MAX_ELEMENTS, SCALAR, Fact, shaped, vector
from graphpass.analysis.shapes.rules.layout import repeated
from graphpass.analysis.shapes.site import Rule, Site, each, like

# Up to this GraphDef version a placeholder's scalar shape meant an unknown one (array_ops.cc).
LAST_AMBIGUOUS_PRODUCER = 21


def declared(site: Site) -> Fact:
    return Fact(site.declared("shape"))


def placeholder(site: Site) -> Fact:
    fact = declared(site)
    return Fact() if fact == SCALAR and site.producer <= LAST_AMBIGUOUS_PRODUCER else fact


def legacy_variable(site: Site) -> Fact:
    """This op could never tell a scalar from an unknown shape (state_ops.cc)."""
    return Fact(declared(site).shape or None)


def assign(site: Site) -> Fact:
    return Fact(site.inputs[1].shape)


def number_range(site: Site) -> Fact:
    start, limit, delta = ((fact.value or (None,))[0] for fact in site.inputs)
    if not isinstance(delta, int):
        return shaped(None)
    if isinstance(start, int) and isinstance(limit, int):
        numbers = range(start, limit, delta)
        return vector(tuple(numbers)) if len(numbers) <= MAX_ELEMENTS else shaped(len(numbers))
    return shaped(divide_up(subtract(limit, start), delta) if delta > 0 else None)


RULES: dict[str, Rule] = {
    **each("Const HostConst", lambda site: constant_fact(site.node.attr("value"))),
    "Placeholder": placeholder,
    **each("PlaceholderV2 PlaceholderWithDefault TemporaryVariable VariableV2", declared),
    "Variable": legacy_variable,
    "VarHandleOp": lambda site: Fact((), element=declared(site)),
    "ReadVariableOp": lambda site: site.held(0),
    "Assign": assign,
    **each("AssignAdd AssignSub ScatterAdd ScatterSub ScatterUpdate", like(0)),
    **each("IsVariableInitialized VarIsInitializedOp", lambda site: SCALAR),
    "Fill": lambda site: repeated(site.sizes(0), site.inputs[1]),
    "Range": number_range,
    "LinSpace": lambda site: shaped(site.size(2)),
    **each(
        """Empty ParameterizedTruncatedNormal RandomStandardNormal RandomUniform RandomUniformInt
        StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform
        StatelessRandomUniformFullInt StatelessRandomUniformFullIntV2 StatelessRandomUniformInt
        StatelessRandomUniformIntV2 StatelessRandomUniformV2 StatelessTruncatedNormal
        StatelessTruncatedNormalV2 TruncatedNormal""",
        lambda site: Fact(site.sizes(0)),
    ),
    "StatelessRandomGetKeyCounter": lambda site: [shaped(1), shaped(2)],
    **each(
        "Multinomial StatelessMultinomial",
        lambda site: shaped(site.ranked(0, 2)[0], site.size(1)),
    ),
}
