"""Nodes for pydantic, which is used only if the application has imported it."""

import sys
from datetime import date, datetime
from typing import Any

from tarry._codec.containers import JSON, sorted_json
from tarry._codec.nodes import Mismatch, Node, UnsupportedType, Walk, with_article
from tarry._codec.records import CompileField, RecordField, RecordNode

# Classes that only mark a constraint: their values are of the class on the right.
CONSTRAINT_TYPES = {
    "AwareDatetime": datetime,
    "FutureDatetime": datetime,
    "PastDatetime": datetime,
    "FutureDate": date,
    "PastDate": date,
}


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


class ModelNode(RecordNode):
    """Stored field by field, since pydantic's own JSON drops zones and knows no app.codec."""

    runs_user_code = True

    def define(self, hints: dict[str, Any], compile_field: CompileField) -> None:
        self.aliases = {}
        self.declared = self.cls.model_fields
        self.open = self.cls.model_config.get("extra") == "allow"
        for name, info in self.declared.items():
            try:
                node = compile_field(name, info.annotation)
            except UnsupportedType:
                if (adapted := adapt(info.annotation)) is None:
                    raise
                node = adapted
            self.fields[name] = RecordField(name, node, info.is_required())
            for alias in (info.alias, info.validation_alias):
                if isinstance(alias, str) and alias not in self.declared:
                    self.aliases[alias] = name

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        parts = super().parts(value, walk)
        if not walk.canonical:
            # Left out so that they are still unset in the job, for model_dump(exclude_unset=True).
            for name in parts.keys() - value.model_fields_set:
                info, part = self.declared[name], parts[name]
                empty = type(part) is info.default_factory and part in ([], {}, set(), ())
                if empty or (type(part) is type(info.default) and part == info.default):
                    del parts[name]
        return parts | (value.model_extra or {})

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        data = super().dump_parts(parts, walk, depth)
        if extra := {name: part for name, part in parts.items() if name not in self.fields}:
            data |= JSON.dump(extra, walk, depth)
        return data

    def load_parts(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        data = {self.aliases.get(name, name): part for name, part in data.items()}
        extra = {
            name: data.pop(name) for name in list(data) if self.open and name not in self.fields
        }
        parts = super().load_parts(data, walk, depth)
        return parts | JSON.load(extra, walk, depth) if extra else parts

    def build(self, parts: dict[str, Any]) -> Any:
        try:
            if self.cls.__pydantic_root_model__:
                return self.cls(*parts.values())
            if any(info.validation_alias for info in self.declared.values()):
                return self.cls.model_validate(parts, by_alias=False, by_name=True)
            return self.cls.model_validate(parts)
        except sys.modules["pydantic"].ValidationError as error:
            # Its messages and the deeper steps of its paths can quote the value.
            first = error.errors()[0]
            path = [f".{name}" for name in first["loc"][:1] if name in self.fields]
            raise Mismatch(f"fails {self.name}'s validation ({first['type']})", *path) from None

    def verify(self, value: Any, parts: dict[str, Any], data: Any, depth: int) -> None:
        super().verify(value, parts, data, depth)
        if value.__pydantic_private__:
            test_walk = Walk()
            back = self.load(data, test_walk, depth)
            if not test_walk.pending and back.__pydantic_private__ != value.__pydantic_private__:
                raise Mismatch("would not come back equal: its private attributes are not stored")


class RootModelNode(ModelNode):
    """Stored as its one value."""

    @property
    def kinds(self) -> frozenset[type]:
        return self.fields["root"].node.kinds

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        return RecordNode.parts(self, value, walk)

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> Any:
        return super().dump_parts(parts, walk, depth)["root"]

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        return super().load({"root": data}, walk, depth)


def model_for(cls: Any) -> ModelNode:
    return RootModelNode(cls) if cls.__pydantic_root_model__ else ModelNode(cls)


class TypeAdapterNode(Node):
    """A type that only pydantic knows, such as a URL or an IP address."""

    _kinds = JSON.kinds

    def __init__(self, annotation: Any, adapter: Any) -> None:
        self.adapter = adapter
        self.name = getattr(annotation, "__name__", None) or str(annotation)
        self.expected = with_article(self.name)

    def accepts(self, value: Any) -> bool:
        return True

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        try:
            data = self.adapter.dump_python(value, mode="json", warnings="error")
        except Exception:
            raise self.wrong_value(value) from None
        data = JSON.dump(data, walk, depth)
        if self.load(data, walk, depth) != value:
            raise Mismatch(
                f"would not come back equal from pydantic's JSON for {self.name}; "
                "to store it, register app.codec() for its type"
            )
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        text = sorted_json(JSON.load(data, walk, depth))
        try:
            return self.adapter.validate_json(text)
        except Exception:
            raise self.wrong_data(data) from None


def adapt(annotation: Any) -> Node | None:
    pydantic = sys.modules.get("pydantic")
    if pydantic is None:
        return None
    try:
        return TypeAdapterNode(annotation, pydantic.TypeAdapter(annotation))
    except pydantic.PydanticUserError:
        return None
