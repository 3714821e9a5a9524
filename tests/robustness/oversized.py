"""Small files that would unfold without end. Run, it gives each to every command, under caps."""

import contextlib
import json
import resource
import sys
from pathlib import Path

from click.testing import CliRunner

from graphpass.cli import group

FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'
INPUT = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'


def calls(depth, width):
    """Each function calls the next `width` times."""
    functions = []
    for level in range(depth):
        op, port = (f"f{level + 1}", "y") if level + 1 < depth else ("Tanh", "y")
        sources = ["x", *(f"n{i}:{port}:0" for i in range(width))]
        attr = FLOAT if op == "Tanh" else ""
        body = [
            f'node_def {{ name: "n{i}" op: "{op}" input: "{sources[i]}" {attr} }}'
            for i in range(width)
        ]
        functions.append(
            f'function {{ signature {{ name: "f{level}" input_arg {{ name: "x" type: DT_FLOAT }} '
            f'output_arg {{ name: "y" type: DT_FLOAT }} }} {" ".join(body)} '
            f'ret {{ key: "y" value: "{sources[-1]}" }} }}'
        )
    return f'{INPUT} node {{ name: "y" op: "f0" input: "x" }} library {{ {" ".join(functions)} }}'


def product_with_constant(rows):
    shape = f"tensor_shape {{ dim {{ size: {rows} }} dim {{ size: 1024 }} }}"
    return (
        f'{INPUT} node {{ name: "w" op: "Const" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} '
        f'attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT {shape} float_val: 1 }} }} }} }} '
        f'node {{ name: "y" op: "MatMul" input: "x" input: "w" {FLOAT} }}'
    )


NESTING = 'attr { key: "f" value { func { name: "g" '
PAST = {
    "deep": calls(2000, 1),
    "doubling": calls(60, 2),
    "constant": product_with_constant(2**40),
    "list": f'{INPUT} node {{ name: "u" op: "Unpack" input: "x" {FLOAT} '
    'attr { key: "num" value { i: 2000000000 } } } node { name: "y" op: "NoOp" input: "u:7" }',
    "nested": f'node {{ name: "x" op: "NoOp" {NESTING * 2000} {"} } }" * 2000} }}',
}
WITHIN = {"deep": calls(199, 1), "constant": product_with_constant(2**21)}
COMMANDS = {
    "inspect": [],
    "audit": ["--isolated"],
    "plan": [],
    "convert": ["-o", "out", "--force", "--no-verify", "--bfloat16"],
    "transform": ["-o", "out", "--force", "--no-verify", "-p", "inline"],
    "diff": ["model"],
    "draw": ["-o", "picture.dot"],
    "verify": ["model"],
}


def outcome(command):
    result = CliRunner().invoke(group, [command, "model", *COMMANDS[command]])
    return [result.exit_code, result.stderr]


def main(folder):
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    found = {}
    with contextlib.chdir(folder):
        for kind, texts in (("past", PAST), ("within", WITHIN)):
            for name, text in texts.items():
                Path("model").write_text(text)
                commands = [c for c in COMMANDS if kind == "past" or c != "verify"]
                found[f"{kind} {name}"] = {command: outcome(command) for command in commands}
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1])
