"""A sheet for each JAX module, with the ops that one platform runs."""

from collections import Counter

from graphpass.ir import ARG, Node
from graphpass.messages.wording import counted, listed, shape_text
from graphpass.ops.stablehlo.call import platforms
from graphpass.ops.stablehlo.module import CALL_MODULE, ModuleValue, module_of, producer
from graphpass.ops.stablehlo.unfolding import ARGUMENT, UnfoldedOp, unfolded
from graphpass.pictures.scene import Item, Link, Scene, Sheet, new_item

_DTYPES = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}


def add_modules(scene: Scene) -> None:
    for item in [item for item in scene.items if item.node.op == CALL_MODULE]:
        module, named = module_of(item.node), platforms(item.node)
        is_on_tpu = "TPU" in scene.sheets[item.sheet].cluster or item.frame in scene.frames
        wanted = "TPU" if is_on_tpu else "CPU"
        at = named.index(wanted) if wanted in named else 0
        try:
            if module.problem:
                raise ValueError(module.problem)
            steps, results = unfolded(module, at if len(named) > 1 else None)
        except ValueError as error:
            item.notes += (f"Its module does not open: {error}.",)
            continue
        ops = Counter(step.instruction.op for step in steps if step.instruction.op != ARGUMENT)
        where = f" for {named[at]}" if named else ""
        tally = ", ".join(f"{count:,} {op}" for op, count in ops.most_common())
        version = f"{producer(item.node.attrs['module'].s)} {module.digest[:12]}"
        item.texts = {"module": f"{version}, {counted(ops.total(), 'op')}{where}: {tally}"}
        if len(named) > 1:
            item.notes += (f"It is built for {listed(named)}, and opens as {named[at]} runs it.",)
        title = f"module of {item.node.name}{where}"
        scene.sheets.append(sheet := Sheet(title, title))
        item.opens += (number := len(scene.sheets) - 1,)
        types = {step.name: [*map(_type, step.instruction.results)] for step in steps}
        operands = [scene.items[link.source] for link in item.links if link.tensor is not None]
        arguments = range(len(module.functions["main"].arguments))
        given = zip(reversed(arguments), reversed(operands), strict=False)
        fixed = {f"arg{slot}" for slot, operand in given if operand.fixed}
        for step in steps:
            if _is_fixed(step, fixed):
                fixed.add(step.name)
            sheet.items[step.name] = scene.add(inner := _item(step, number, step.name in fixed))
            inner.outputs, inner.is_served = tuple(types[step.name]), item.is_served
            inner.links = [
                Link(sheet.items[ref.node], types[ref.node][ref.port], port=ref.port)
                for ref in step.inputs
            ]
        for inner in (scene.items[sheet.items[ref.node]] for ref in results):
            inner.role = inner.role or "output" * (not inner.fixed)


def _is_fixed(step: UnfoldedOp, fixed: set[str]) -> bool:
    """Whether it follows from weights, constants and sizes, so that it folds into its user."""
    one = step.instruction
    if one.op == ARGUMENT or one.regions or not one.results:
        return False
    return one.op == "get_dimension_size" or all(ref.node in fixed for ref in step.inputs)


def _item(step: UnfoldedOp, sheet: int, is_fixed: bool) -> Item:
    op = step.instruction.op
    node = Node(step.name, ARG if op == ARGUMENT else op, step.inputs, (), "", {}, None)
    item = new_item(node, sheet, is_fixed)
    item.role = "input" * (op == ARGUMENT and not is_fixed)
    item.texts = {key: str(value) for key, value in step.instruction.attrs.items()}
    return item


def _type(value: ModuleValue) -> str:
    kind = value.dtype.rstrip("0123456789")
    dtype = _DTYPES[kind] + value.dtype[len(kind) :] if kind in _DTYPES else value.dtype
    sizes = "" if value.sizes is None else shape_text(value.sizes)
    return ("bool" if dtype == "int1" else dtype) + sizes
