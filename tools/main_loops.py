"""Finds whether a kernel's main loops are free of spills, in the output of `cuobjdump -sass`.

A main loop is the innermost loop around a tensor-core instruction. Warps that only load or schedule have none.
"""

import re
from collections.abc import Iterator

import networkx as nx

_INSTRUCTION = re.compile(r"/\*(?P<address>[0-9a-f]{4,})\*/\s+(?P<guard>@\S+ )?(?P<name>[A-Z0-9]+)(?P<rest>[^;]*);")
_TARGET = re.compile(r"0x(?P<address>[0-9a-f]+)\s*$")
_INSTRUCTION_BYTES = 16
_PRODUCTS = {"HMMA", "HGMMA", "QGMMA"}
# R1 is the stack pointer. An array that is meant to be in local memory has its address in another register.
_SPILL = re.compile(r"(LDL|STL)[^\[]*\[R1(\+0x[0-9a-f]+)?\]")


def _control_flow(code: str) -> "nx.DiGraph[int]":
    flow: nx.DiGraph[int] = nx.DiGraph()
    for match in _INSTRUCTION.finditer(code):
        address, name, rest = int(match["address"], 16), match["name"], match["rest"]
        flow.add_node(address, name=name, spills=bool(_SPILL.match(name + rest)))
        if name == "BRA" and (target := _TARGET.search(rest)):
            flow.add_edge(address, int(target["address"], 16))
        conditional = match["guard"] or "," in rest
        if conditional or name not in {"BRA", "EXIT", "RET"}:
            flow.add_edge(address, address + _INSTRUCTION_BYTES)
    return flow


def _main_loops(flow: "nx.DiGraph[int]", products: set[int]) -> Iterator[set[int]]:
    for loop in nx.strongly_connected_components(flow):
        if len(loop) == 1 or not loop & products:
            continue
        # Without the way back to its start, what still goes round is the loops inside it.
        entries = {address for address in loop if set(flow.predecessors(address)) - loop} or {min(loop)}
        body = nx.DiGraph(flow.subgraph(loop))
        body.remove_edges_from(list(body.in_edges(entries)))
        inner = list(_main_loops(body, products))
        yield from inner
        if (loop & products).difference(*inner):
            yield loop


def has_clean_main_loops(code: str) -> bool:
    """False for a kernel with no main loop."""
    flow = _control_flow(code)
    names = nx.get_node_attributes(flow, "name")
    loops = list(_main_loops(flow, {address for address in names if names[address] in _PRODUCTS}))
    return bool(loops) and not any(flow.nodes[address]["spills"] for loop in loops for address in loop)
