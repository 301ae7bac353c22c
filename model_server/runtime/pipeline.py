"""The structure of a served model: defenses around one graph, or around an ensemble.

The field names are stored in the zoo, and are part of a model's fingerprint.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from model_server.defenses import DefenseSpec


@dataclass(frozen=True)
class Graph:
    """A reference to a stored ONNX network."""

    digest: str  # SHA-256 of the canonical ONNX file, which is stored under that name.
    batchable: bool  # False if the graph takes only one image at a time.


@dataclass(frozen=True)
class Pipeline:
    """Defenses around `members`. Several members are an ensemble, which averages their probabilities."""

    defenses: tuple[DefenseSpec, ...]  # Outermost first.
    members: tuple[Pipeline | Graph, ...]

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Pipeline:
        """Invert `dataclasses.asdict`, whose tuples may have become lists in JSON."""
        defenses = tuple(DefenseSpec(**spec) for spec in fields["defenses"])
        members = tuple(
            Graph(**member) if "digest" in member else Pipeline.from_dict(member) for member in fields["members"]
        )
        return Pipeline(defenses, members)

    def iterate_graphs(
        self, outer_defenses: tuple[DefenseSpec, ...] = ()
    ) -> Iterator[tuple[tuple[DefenseSpec, ...], Graph]]:
        """Yield (defenses, graph) for each graph at any depth, with the defenses that enclose it, outermost first.

        `outer_defenses` are those around this pipeline, and start each tuple.
        """
        defenses = outer_defenses + self.defenses
        for member in self.members:
            if isinstance(member, Graph):
                yield defenses, member
            else:
                yield from member.iterate_graphs(defenses)

    def remove_defenses(self) -> Pipeline:
        """Return the same graph or ensemble without any defense, and without redundant nesting."""
        members: list[Pipeline | Graph] = []
        for member in self.members:
            if isinstance(member, Graph):
                members.append(member)
            else:
                base = member.remove_defenses()
                members.append(base.bare_graph or base)
        if len(members) == 1 and isinstance(members[0], Pipeline):
            return members[0]
        return Pipeline((), tuple(members))

    def has_undefended_base(self, pipelines: Iterable[Pipeline]) -> bool:
        """Return whether this has defenses, and `pipelines` include it without them: whole, or each of its graphs."""
        if not self.all_defenses:
            return False
        bases = [pipeline.remove_defenses() for pipeline in pipelines if not pipeline.all_defenses]
        bare_graphs = {base.bare_graph for base in bases}
        return self.remove_defenses() in bases or all(graph in bare_graphs for _, graph in self.iterate_graphs())

    @property
    def all_defenses(self) -> list[DefenseSpec]:
        """The defenses at every level, outermost first."""
        defenses = list(self.defenses)
        for member in self.members:
            if isinstance(member, Pipeline):
                defenses += member.all_defenses
        return defenses

    @property
    def outermost_defense(self) -> DefenseSpec | None:
        """The defense that encloses the whole model, or None if there is none."""
        if self.defenses:
            return self.defenses[0]
        if len(self.members) == 1 and isinstance(self.members[0], Pipeline):
            return self.members[0].outermost_defense
        return None

    @property
    def bare_graph(self) -> Graph | None:
        """The only graph, or None with a defense or several graphs.

        A bare graph needs no torch for labels and scores.
        """
        (defenses, graph), *other_paths = self.iterate_graphs()
        return None if defenses or other_paths else graph
