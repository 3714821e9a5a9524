"""The `strip-debug` pass."""

from collections import Counter
from dataclasses import replace

from graphpass import edit, ir
from graphpass.analysis.selection import plain_ends
from graphpass.edit import Node
from graphpass.edit.context import PassContext, location
from graphpass.edit.trimming import without_flow_contexts
from graphpass.edit.views import ir_node, is_selected
from graphpass.ir import MetaGraph
from graphpass.messages.wording import counted, listed
from graphpass.ops import Trait, has
from graphpass.ops.calls import is_plain_call
from graphpass.ops.effects import is_removable
from graphpass.transforms.dead_code import without_dead_code
from graphpass.transforms.outcome import Outcome, left_alone

_DEBUG = Trait.CHECKS | Trait.PRINTS


def strip_debug(context: PassContext) -> Outcome:
    """Remove asserts, prints and numeric checks, with whatever is computed only for them.

    Whatever ran before and after one keeps that order. A request that a check refused is now
    answered. Inside loops, the guards and the loop variables that served only a check go too.
    """
    given, context = context, without_flow_contexts(context)
    stripper = _Stripper(context.meta)
    editors = {editor.function: editor for editor in edit.editors(context)}
    for function in (*context.meta.callees_first, ""):
        stripper.strip(editors[function])
    if not (found := stripper.found):
        found_elsewhere = (
            (location(graph, node), "the selection does not run it")
            for graph in context.meta.graphs()
            for node in graph.nodes.values()
            if _is_debug(node.op)
        )
        summary = "there is no assert, print or numeric check"
        return Outcome(given.model, summary, left_alone(found_elsewhere))
    kinds = listed(f"{op} {count:,}" for op, count in sorted(found.items()))
    notes = ("a request that a check refused is now answered",)
    checked = any(op.startswith(("Assert", "Check")) for op in found)
    summary = f"removed {counted(found.total(), 'debug node')} ({kinds})"
    model = edit.apply(context, editors.values())
    after, ends = replace(context, model=model), plain_ends(context.meta.graph)
    meta = without_dead_code(after, stripper.stripped, ends, stripper.has_no_effect)
    model = after.with_graphs(meta.graphs())
    return Outcome(model, summary, notes if checked else (), drops_checks=True)


def _is_debug(op: str) -> bool:
    return has(op, _DEBUG) or op == "DebugGradientIdentity"


class _Stripper:
    """`stripped` are the functions that lost a debug node, and `pure` those without effects."""

    def __init__(self, meta: MetaGraph) -> None:
        self.meta = meta
        self.found: Counter[str] = Counter()
        self.stripped: set[str] = set()
        self.pure: set[str] = set()

    def strip(self, editor: edit.Editor) -> None:
        nodes = editor.nodes.values()
        debug = {n for n in nodes if _is_debug(n.op) and is_selected(n)}
        guards = {n for n in nodes if self.stripped.intersection(self.meta.callees(ir_node(n)))}
        self.found.update(node.op for node in debug)
        if debug or guards:
            self.stripped.add(editor.function)
            needless = self._needless(editor, debug, guards)
            for node in editor.order:
                if node in needless:
                    editor.remove(node)
                elif node in debug:
                    waits = editor.controls_for(node, node.inputs[1:])
                    first, dtype = node.inputs[:1], node.attr("T")
                    editor.replace(
                        node, node.copy("Identity", inputs=first, controls=waits, T=dtype)
                    )
        if all(node in debug or node.op == "_Arg" or self._is_pure(node) for node in nodes):
            self.pure.add(editor.function)

    def _is_pure(self, node: Node) -> bool:
        return self.has_no_effect(ir_node(node))

    def has_no_effect(self, node: ir.Node) -> bool:
        if is_plain_call(self.meta, node):
            return self.pure.issuperset(self.meta.callees(node))
        return is_removable(node)

    def _needless(self, editor: edit.Editor, debug: set[Node], guards: set[Node]) -> set[Node]:
        """The nodes whose only purpose was a check: what feeds one, and the If around one."""
        held = {tensor.node for tensor in editor.results}
        held.update(node for node in editor.order if node.is_exported and not editor.function)
        guarded = set(filter(self._is_pure, guards))
        for node in editor.order:
            is_inner = bool(editor.function or node.dependents)
            if node.op == "Identity" and node.inputs[0].node in guarded and is_inner:
                guarded.add(node)
        needless: set[Node] = set()
        fed_a_check: set[Node] = set()
        # The edge that closes a TF1 loop is not in this order, and ends at a Merge, which stays.
        for node in reversed(editor.order):
            is_unread = node not in held and (node in fed_a_check or node in guarded)
            if (node in debug and not has(node.op, Trait.TAP | Trait.COPY)) or (
                is_unread and (node in debug or self._is_pure(node))
            ):
                needless.add(node)
            read = 0 if node in needless else 1 if node in debug else len(node.inputs)
            held.update(tensor.node for tensor in node.inputs[:read])
            fed_a_check.update(tensor.node for tensor in node.inputs[read:])
        return needless
