"""The tools of one request, as parsers and grammars need them."""

from dataclasses import dataclass, field
from functools import cached_property

from accelerate_awq.serving.parsers.schemas import SchemaError, Schemas
from accelerate_awq.serving.request import Json

_MAX_STEPS = 20_000  # a parser takes them on the event loop


class Signature:
    """The names and types of a tool's arguments, worked out when a call needs them."""

    def __init__(self, parameters: Json) -> None:
        self._schemas = Schemas(parameters, _MAX_STEPS)
        self._branches: dict[str, list[Json]] = {}

    def declares(self, key: str) -> bool:
        return any(key in properties for properties, _ in self._objects)

    def branches(self, key: str) -> list[Json]:
        """What the argument may be: anything, if its schema does not tell."""
        if key not in self._branches:
            schemas = [properties[key] for properties, _ in self._objects if key in properties]
            schemas = schemas or [others for _, others in self._objects]
            self._branches[key] = self._read({"anyOf": schemas}) or Schemas({}, _MAX_STEPS).branches(True)
        return self._branches[key]

    @cached_property
    def _objects(self) -> list[tuple[Json, object]]:
        """For each form that the arguments may take, its properties and the schema of any others."""
        objects = []
        for branch in self._read(self._schemas.root | {"type": "object"}):
            properties = branch.get("properties")
            objects.append((properties if isinstance(properties, dict) else {}, branch.get("additionalProperties", {})))
        return objects

    def _read(self, schema: Json) -> list[Json]:
        try:
            return self._schemas.branches(schema)
        except SchemaError:
            return []


@dataclass(frozen=True)
class ToolUse:
    offered: list[Json] = field(default_factory=list)  # what the model is shown
    allowed: list[Json] = field(default_factory=list)  # what it may call
    is_required: bool = False
    is_strict: bool = False
    is_parallel: bool = True
    custom_names: frozenset[str] = frozenset()  # of those that take one text, as their only argument

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        return {tool["function"]["name"]: Signature(tool["function"]["parameters"]) for tool in self.offered}
