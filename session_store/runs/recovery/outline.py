"""The names of an agent's nodes and their order, as far as they are known before it runs.

A step that is cut off has left no trace, and storing its start first would cost a round trip. So a run stores this
outline once, and a later attempt checks that the code still has each node that may have been running.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from google.adk.agents import LoopAgent, ParallelAgent, SequentialAgent
from google.adk.events.event import Event
from google.adk.workflow import START, Workflow

from session_store.runs.recovery.records import Line, LineKind

# For each workflow or agent by name, the pairs of a part and one that follows it. "" stands for the start, and holds
# the root.
Edges = dict[str, list[list[str]]]


class Outline:
    def __init__(self, root: Any) -> None:
        self.edges: Edges = {"": [["", root.name]]}
        seen, nodes = {id(root)}, [root]
        for node in nodes:
            parts, edges = self._parts_of(node)
            if edges:
                self.edges.setdefault(node.name, []).extend(edges)
            nodes += [part for part in parts if id(part) not in seen]
            seen.update(map(id, parts))
        self._names = {name: {after for _, after in edges} for name, edges in self.edges.items()}

    def _parts_of(self, node: Any) -> tuple[list[Any], list[list[str]]]:
        if isinstance(node, Workflow) and node.graph:
            pairs = [(edge.from_node, edge.to_node) for edge in node.graph.edges]
            return node.graph.nodes, [["" if a.name == START.name else a.name, b.name] for a, b in pairs]
        parts = list(getattr(node, "sub_agents", ()))
        names = [part.name for part in parts]
        if type(node) in (SequentialAgent, LoopAgent):
            return parts, list(map(list, itertools.pairwise(["", *names])))
        return parts, [["", name] for name in names if type(node) is ParallelAgent]

    def has(self, outer: str, name: str) -> bool:
        return name in self._names.get(outer, ())

    def missing_part(self, recorded: Edges, lines: Sequence[Line], earlier: Sequence[Event]) -> str | None:
        """A part that an earlier attempt has reached or may have reached next, and that this code lacks.

        `earlier` has the events of the invocation's earlier runs. After a reply, ADK goes on behind their nodes.
        """
        starts = [(_name_in(address), value[1]) for kind, address, _, value in lines if kind == LineKind.START]
        ended = {_name_in(address) for kind, address, *_ in lines if kind == LineKind.END}
        cut_off = {name for name, is_step in starts if is_step} - ended
        started = {name for name, _ in starts} | {event.author for event in earlier}
        started |= {part.partition("@")[0] for event in earlier for part in event.node_info.path.split("/")}
        outers = [""]
        for outer in outers:
            for before, after in recorded.get(outer, ()):
                if not before or (before in started and before not in cut_off):
                    if not self.has(outer, after):
                        return after
                    if after not in outers and after in recorded:
                        outers.append(after)
        # An agent that a model has transferred to has no edge that leads to it.
        others = (outer for outer in recorded if outer in started and outer not in outers)
        lost = (after for outer in others for _, after in recorded[outer] if not self.has(outer, after))
        return next(lost, None)


def _name_in(address: str) -> str:
    return address.rpartition(":")[2].partition("#")[0]
