"""The paths to the objects of a SavedModel or of a checkpoint, which both list as a graph."""

from collections.abc import Sequence

from graphpass.schema.messages import Message

OF_RESOURCES = ("_create_resource", "_initialize", "_destroy_resource")
# Keras fills these lists from sets, so their order changes from one export to the next.
UNORDERED_LISTS = ("_all_variables", "_misc_assets")


def traces_of(saved: Message) -> list[str]:
    """The functions of the library that an object stands for; none unless it is a function."""
    bare = saved.bare_concrete_function.concrete_function_name
    return [bare] if bare else list(saved.function.concrete_functions)


def parameter_name(key: str) -> str:
    """The keyword by which Python takes an input (core/function/polymorphism/function_type.py)."""
    plain = "".join(letter if letter.isalnum() else "_" for letter in key)
    return plain if plain[:1].isalpha() else f"arg_{plain}"


def unordered_lists(objects: Sequence[Message]) -> set[int]:
    return {
        c.node_id for root in objects[:1] for c in root.children if c.local_name in UNORDERED_LISTS
    }


def object_paths(objects: Sequence[Message], longest: int = 0) -> dict[int, str]:
    """The path by which each object is first reached, such as `layer.kernel`; empty for the root.

    Their order is fixed by names. With `longest`, a path keeps only so many of its last characters.
    """
    unordered = unordered_lists(objects)
    paths = {0: ""} if objects else {}
    pending, last = list(paths), list[int]()
    for queue in (pending, last):
        for parent in queue:
            for child in sorted(objects[parent].children, key=lambda c: c.local_name):
                if child.node_id not in paths and 0 <= child.node_id < len(objects):
                    above = f"{paths[parent]}." if parent else ""
                    paths[child.node_id] = (above + child.local_name)[-longest:]
                    (last if child.node_id in unordered else queue).append(child.node_id)
    return paths
