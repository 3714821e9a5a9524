"""--length-buckets, for each site that requests enter. Clusters are found in the padded site."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graphpass.analysis.padding import NotPaddable, Padding, PadOptions, analyse_padding
from graphpass.analysis.sites import Site, find_sites
from graphpass.conversion.convert_options import ConvertOptions
from graphpass.conversion.forms.length_buckets import with_padding
from graphpass.ir import Graph, MetaGraph, Signature
from graphpass.ir.edit import Names
from graphpass.messages.errors import OptionError
from graphpass.messages.wording import listed, printable
from graphpass.planning.placement import Target
from graphpass.schema import dtypes


@dataclass(frozen=True)
class PaddedSites:
    """`graphs` replace those of the sites, and call the `functions`.

    `buckets` are those in use, as none is longer than a model's table of positions.
    """

    graphs: Mapping[str, Graph]
    functions: Sequence[Graph]
    buckets: tuple[int, ...]
    notes: Sequence[str]
    refusal: str | None

    def padded(self, site: Site) -> Site:
        """A new node runs for the requests, and within the functions, of those that it serves."""
        if (graph := self.graphs.get(site.graph.name)) is None:
            return site
        demands, stacks = dict(site.demands), dict(site.stacks)
        for name in reversed(graph.order):
            if name not in site.graph.nodes:
                for user in filter(demands.__contains__, graph.consumers[name]):
                    demands[name] = demands.get(name, 0) | demands[user]
                    stacks[name] = stacks.get(name) or stacks.get(user, ())
        fetched = tuple(result.ref for result in graph.results) if graph.name else site.fetched
        return replace(site, graph=graph, demands=demands, stacks=stacks, fetched=fetched)


def plan_padding(
    meta: MetaGraph, chosen: Sequence[Signature], options: ConvertOptions, target: Target
) -> PaddedSites:
    pad_options = PadOptions(
        options.length_buckets, _values(meta, chosen, options.pad), target.batch_axes
    )
    graphs, functions, buckets, notes, obstacles = {}, list[Graph](), set[int](), [], []
    taken = Names(meta.functions)
    for site in find_sites(meta, chosen):
        names = listed(filter(None, site.signatures)) if any(site.signatures) else ""
        whose = f"signature {names}" if names else "the graph"
        try:
            padding = analyse_padding(meta, site, pad_options)
        except NotPaddable as fault:
            node = f", at node {fault.node.name} ({fault.node.op})" if fault.node else ""
            obstacles.append(f"padding may change the answer of {whose}{node}: {fault}")
            continue
        if padding is None:
            notes.append(f"no input of {whose} has an open length, so it is not padded")
            continue
        graphs[site.graph.name], *new = with_padding(meta, site, padding, taken)
        functions += new
        buckets.update(padding.buckets)
        notes += _notes(site, padding)
    if not graphs and not obstacles:
        obstacles.append("no input has an open length beside its batch axis, which is its first")
    refusal = printable(
        f"requests cannot be padded: {'; '.join(obstacles)}. --signature leaves a signature out, "
        "and nothing is padded without --length-buckets"
    )
    used = tuple(sorted(buckets)) or options.length_buckets
    told = list(dict.fromkeys(notes))
    return PaddedSites(graphs, functions, used, told, refusal if obstacles else None)


def _values(
    meta: MetaGraph, chosen: Sequence[Signature], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Each padding as a value of its input's type."""
    known = {
        name: dtypes.base(meta.graph.dtype(info.refs[0]))
        for signature in chosen
        for key, info in signature.inputs.items()
        for name in (key, str(info.refs[0]))
    }
    values = {}
    for stated, value in given.items():
        if (name := stated if stated in known else f"{stated}:0") not in known:
            raise OptionError(
                f"--pad names {printable(stated)}, which is no input; choose from {listed(known)}"
            )
        try:
            values[name] = _parsed(str(value), known[name])
        except (KeyError, ValueError) as error:
            raise OptionError(
                f"--pad {printable(stated)}={printable(value)} does not fit the input's type, "
                f"{dtypes.name(known[name])}"
            ) from error
    return values


def _parsed(text: str, dtype: int) -> Any:
    if dtype == dtypes.STRING:
        return text
    if dtype == dtypes.BOOL:
        return {"0": 0, "false": 0, "1": 1, "true": 1}[text.lower()]
    if dtype not in dtypes.INTEGERS:
        return float(text)
    # This raises OverflowError for a number that the type cannot hold.
    try:
        int(text).to_bytes(dtypes.size(dtype), signed=not dtypes.name(dtype).startswith("u"))
    except OverflowError as error:
        raise ValueError(text) from error
    return int(text)


def _notes(site: Site, padding: Padding) -> Iterator[str]:
    longest, shortest = padding.buckets[-1], max(padding.shortest.values())
    if longest < padding.pad_options.buckets[-1]:
        yield f"the model has only {longest:,} positions, so no bucket is longer"
    short = f", or shorter than {shortest:,}," if shortest > 1 else ""
    yield f"a request longer than {longest:,}{short} is answered unpadded"
    if not site.graph.name:
        yield "only the chosen outputs are cut back; any other tensor has the padded length"
