"""Nodes for pydantic, which is used only if the application has imported it."""

import sys
from datetime import date, datetime
from typing import Any, NamedTuple, get_args

import msgspec

from tarry._codec.containers import JSON, sorted_json
from tarry._codec.nodes import Mismatch, Node, Placeholder, Walk, tag_of, with_article
from tarry._codec.records import CompileField, RecordField, RecordNode
from tarry._codec.stand_ins import plain_value
from tarry._codec.unions import with_default

# Classes that only mark a constraint: their values are of the class on the right.
CONSTRAINT_TYPES = {
    "FutureDatetime": datetime,
    "PastDatetime": datetime,
    "FutureDate": date,
    "PastDate": date,
}


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and issubclass(cls, main.BaseModel)


def is_url(cls: type) -> bool:
    """Whether it is one of pydantic's URL classes, which `model_dump()` leaves in its dict."""
    return cls.__module__ == "pydantic.networks" and hasattr(cls, "unicode_string")


def generic_origin(cls: Any) -> Any:
    """`Page` for `Page[Cat]`. pydantic treats instances of the two as equal."""
    return (cls.__pydantic_generic_metadata__["origin"] or cls) if is_model(cls) else cls


class _ModelState(NamedTuple):
    """All that a model holds. It is stored for a model that validation would not make again."""

    fields: dict[str, Any]
    untyped: dict[str, Any]  # fields whose values are not of their annotated types
    extra: dict[str, Any]
    private: dict[str, Any]
    fields_set: list[str]


_STATE = "model state"


class ModelNode(RecordNode):
    """Stored field by field, since pydantic's own JSON drops zones and knows no app.codec."""

    runs_user_code = True

    def define(self, annotations: dict[str, Any], compile_field: CompileField) -> None:
        self.aliases = {}
        self.declared = self.cls.model_fields
        self.open = self.cls.model_config.get("extra") == "allow"
        for name, info in self.declared.items():
            node = with_default(compile_field(name, info.annotation), info.default)
            self.fields[name] = RecordField(name, node, info.is_required())
            for alias in (info.alias, info.validation_alias):
                if isinstance(alias, str) and alias not in self.declared:
                    self.aliases[alias] = name

    def _field_values(self, value: Any, walk: Walk) -> dict[str, Any]:
        if walk.extended and generic_origin(type(value)) is generic_origin(self.cls):
            return {name: part for name, part in vars(value).items() if name in self.fields}
        return super().parts(value, walk)

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        parts = self._field_values(value, walk)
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
        return data | self.dump_extra(parts, walk, depth) if self.open else data

    def load_parts(self, data: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        data = {self.aliases.get(name, name): part for name, part in data.items()}
        if not self.open:
            return super().load_parts(data, walk, depth)
        declared = {name: part for name, part in data.items() if name in self.fields}
        return super().load_parts(declared, walk, depth) | self.load_extra(data, walk, depth)

    def dump(self, value: Any, walk: Walk, depth: int) -> Any:
        if type(value) is Placeholder and type(value.content) is _ModelState and value.node is self:
            if not walk.extended:
                raise self.wrong_value(value)
            return self._dump_state(value.content, walk, depth)
        if not walk.extended or type(value) is Placeholder:
            return super().dump(value, walk, depth)
        value = plain_value(value) if not is_model(type(value)) else value
        parts = self.parts(value, walk)
        fields, untyped, wrong = self._dump_each(parts, walk, depth)
        extra = self.dump_extra(parts, walk, depth)
        if wrong is None:
            data = self.usual_form(fields | extra, walk)
            try:
                if not walk.canonical:
                    self.verify(value, parts, data, walk, depth)
                return data
            except Mismatch as problem:
                wrong = problem
        if not self._may_be_valid(parts):
            raise wrong
        state = _ModelState(fields, untyped, extra, {}, [])
        if not walk.canonical:
            state.fields_set.extend(sorted(value.model_fields_set))
            state.private.update(self._dump_private(value.__pydantic_private__ or {}, walk, depth))
        return walk.tagged(_STATE, state._asdict())

    def usual_form(self, fields: dict[str, Any], walk: Walk) -> Any:
        return fields if tag_of(fields) is None else walk.tagged(self.name, fields)

    def _dump_each(
        self, parts: dict[str, Any], walk: Walk, depth: int
    ) -> tuple[dict[str, Any], dict[str, Any], Mismatch | None]:
        """Dump each field by its annotation, or else by its value. Also return the first misfit.

        A valid model can hold a subclass, the value of an enum, or whatever a validator returned.
        """
        depth = walk.enter(len(parts), depth)
        fields, untyped, first = {}, {}, None
        for name, node, required in self.fields.values():
            if name not in parts:
                if required:
                    raise Mismatch(f"lacks the field {name!r}")
                continue
            before = walk.bytes_left, len(walk.file_ids), walk.new_forms
            try:
                fields[name] = node.dump(parts[name], walk, depth)
            except Mismatch as problem:
                problem.at(f".{name}")
                if problem.tried_untyped:
                    raise
                problem.tried_untyped, first = True, first or problem
                walk.undo(*before)
                try:
                    untyped[name] = self.untyped.dump(parts[name], walk, depth)
                except Mismatch:
                    raise problem from None
        return fields, untyped, first

    def _may_be_valid(self, parts: dict[str, Any]) -> bool:
        """Whether validation can have made these fields, rather than a later assignment."""
        try:
            self._validate(parts)
        except sys.modules["pydantic"].ValidationError as error:
            return all(self._is_excused(it, parts) for it in error.errors())
        except Exception:  # a validator got its own result, and did not expect that type
            return any(_validator_modes(self.cls, name) for name in self.fields)
        return True

    def _is_excused(self, error: dict[str, Any], parts: dict[str, Any]) -> bool:
        """Whether a valid model can get this error from being validated a second time."""
        name: Any = "root" if self.cls.__pydantic_root_model__ else next(iter(error["loc"]), None)
        if name in self.declared and parts.get(name, ...) is self.declared[name].default:
            return True  # pydantic does not validate defaults
        modes = _validator_modes(self.cls, name)
        other_type = error["type"].endswith(("_type", "_parsing"))
        return bool(modes if other_type else modes - {"after"})

    def _dump_private(self, private: dict[str, Any], walk: Walk, depth: int) -> dict[str, Any]:
        try:
            return self.dump_extra(private, walk, depth)
        except Mismatch as problem:
            raise Mismatch(f"has one of its private attributes that {problem.message}") from None

    def _dump_state(self, state: _ModelState, walk: Walk, depth: int) -> Any:
        """The key of a model whose references are not loaded."""
        fields, untyped, _ = self._dump_each(state.fields | state.untyped, walk, depth)
        state = state._replace(
            fields=fields,
            untyped=untyped,
            extra=self.dump_extra(state.extra, walk, depth),
            private=self._dump_private(state.private, walk, depth),
        )
        return walk.tagged(_STATE, state._asdict())

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and (tag := tag_of(data)) is not None:
            if self.is_own_tag(tag) and tag_of(data["value"]) == _STATE:
                data, tag = data["value"], _STATE
            if tag == _STATE:
                return self._load_state(data["value"], walk, depth)
        return self.load_usual_form(data, walk, depth)

    def load_usual_form(self, data: Any, walk: Walk, depth: int) -> Any:
        return super().load(data, walk, depth)

    def _load_state(self, data: Any, walk: Walk, depth: int) -> Any:
        try:
            stored = msgspec.convert([data[name] for name in _ModelState._fields], _ModelState)
        except (TypeError, KeyError, msgspec.ValidationError):
            raise self.wrong_data(data) from None
        pending, inner = len(walk.pending), walk.enter(len(stored.fields), depth)
        state = _ModelState(
            {},
            {},
            self.load_extra(stored.extra, walk, depth),
            self.load_extra(stored.private, walk, depth),
            stored.fields_set,
        )
        if not walk.lenient and (
            gone := (stored.fields | stored.untyped).keys() - self.fields.keys()
        ):
            raise self.unknown(min(gone))
        for name, node, required in self.fields.values():
            try:
                if name in stored.fields:
                    state.fields[name] = node.load(stored.fields[name], walk, inner)
                elif name in stored.untyped:
                    state.untyped[name] = self.untyped.load(stored.untyped[name], walk, inner)
                elif required:
                    raise Mismatch("is missing")
            except Mismatch as problem:
                problem.at(f".{name}")
                raise
        return Placeholder(self, state) if len(walk.pending) > pending else self._restore(state)

    def _restore(self, state: _ModelState) -> Any:
        """Make the model without validation, as `copy` does."""
        given = state.fields | state.untyped
        values: dict[str, Any] = {}
        for name, info in self.declared.items():
            values[name] = (
                given[name]
                if name in given
                else info.get_default(call_default_factory=True, validated_data=values)
            )
        model = self.cls.__new__(self.cls)
        model.__setstate__(
            {
                "__dict__": values,
                "__pydantic_fields_set__": set(state.fields_set),
                "__pydantic_extra__": state.extra if self.open else None,
                "__pydantic_private__": state.private if self.cls.__private_attributes__ else None,
            }
        )
        return model

    def _validate(self, parts: dict[str, Any]) -> Any:
        if self.cls.__pydantic_root_model__:
            return self.cls(*parts.values())
        if any(info.validation_alias for info in self.declared.values()):
            return self.cls.model_validate(parts, by_alias=False, by_name=True)
        return self.cls.model_validate(parts)

    def build(self, parts: dict[str, Any]) -> Any:
        try:
            return self._validate(parts)
        except sys.modules["pydantic"].ValidationError as error:
            # Its messages and the deeper steps of its paths can quote the value.
            first = error.errors()[0]
            path = [f".{name}" for name in first["loc"][:1] if name in self.fields]
            raise Mismatch(f"fails {self.name}'s validation ({first['type']})", *path) from None

    def verify(self, value: Any, parts: dict[str, Any], data: Any, walk: Walk, depth: int) -> None:
        super().verify(value, parts, data, walk, depth)
        if value.__pydantic_private__:
            test_walk = walk.trial()
            back = self.load(data, test_walk, depth)
            if not test_walk.pending and back.__pydantic_private__ != value.__pydantic_private__:
                raise Mismatch("would not come back equal: its private attributes are not stored")


_MODES = {
    "AfterValidator": "after",
    "BeforeValidator": "before",
    "PlainValidator": "plain",
    "WrapValidator": "wrap",
    "Json": "before",
    "EncodedBytes": "before",
    "EncodedStr": "before",
}


def _validator_modes(cls: Any, name: Any) -> set[str]:
    """The modes of the validators that can change this field."""
    decorators = cls.__pydantic_decorators__
    whole = (*decorators.model_validators.values(), *decorators.root_validators.values())
    single = (*decorators.field_validators.values(), *decorators.validators.values())
    modes = {it.info.mode for it in whole}
    modes |= {it.info.mode for it in single if {name, "*"} & set(it.info.fields)}
    info = cls.model_fields.get(name)
    pending = [info.annotation, *info.metadata] if info else []
    while pending:
        item = pending.pop()
        pending.extend(get_args(item))
        kind = item if isinstance(item, type) else type(item)
        if kind.__module__.startswith("pydantic") and kind.__name__ in _MODES:
            modes.add(_MODES[kind.__name__])
    return modes


class RootModelNode(ModelNode):
    """Stored as its one value."""

    @property
    def kinds(self) -> frozenset[type]:
        return self.fields["root"].node.kinds

    def parts(self, value: Any, walk: Walk) -> dict[str, Any]:
        return self._field_values(value, walk)

    def dump_parts(self, parts: dict[str, Any], walk: Walk, depth: int) -> Any:
        return super().dump_parts(parts, walk, depth)["root"]

    def usual_form(self, fields: dict[str, Any], walk: Walk) -> Any:
        return fields["root"]

    def load_usual_form(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and self.is_own_tag(tag_of(data)):
            data = data["value"]
        return self.load_fields({"root": data}, walk, depth)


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
        data = _without_tags(data, walk, depth)
        if self.load(data, walk, depth) != value:
            raise Mismatch(
                f"would not come back equal from pydantic's JSON for {self.name}; "
                "to store it, register app.codec() for its type"
            )
        return data

    def load(self, data: Any, walk: Walk, depth: int) -> Any:
        if walk.tags and self.is_own_tag(tag_of(data)):
            data = data["value"]
        text = sorted_json(JSON.load(data, walk, depth))
        try:
            return self.adapter.validate_json(text)
        except Exception:
            raise self.wrong_data(data) from None


def _without_tags(data: Any, walk: Walk, depth: int) -> Any:
    """Check JSON that pydantic wrote. pydantic reads it back, and knows no tags."""
    extended, tags, walk.extended, walk.tags = walk.extended, walk.tags, False, False
    try:
        return JSON.dump(data, walk, depth)
    finally:
        walk.extended, walk.tags = extended, tags


def adapt(annotation: Any) -> Node | None:
    pydantic = sys.modules.get("pydantic")
    if pydantic is None:
        return None
    try:
        return TypeAdapterNode(annotation, pydantic.TypeAdapter(annotation))
    except pydantic.PydanticUserError:
        return None
