"""A function's parameters and return type, as the rules for storing its arguments and result."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any, Never, NoReturn, get_type_hints

import msgspec
from msgspec import UNSET, Raw

from skiplock.errors import InvalidOption, InvalidPayload, UnknownArgument
from skiplock.model.options import JOB_CHECKS
from skiplock.model.parameters import VARIADIC, hides_parameters, signature_of
from skiplock.model.serialization import Shape, decodable, models
from skiplock.model.serialization.annotation_outline import outline_of
from skiplock.model.serialization.fixed_order import has_fixed_order
from skiplock.model.serialization.outline import Outline, all_keys, fingerprint
from skiplock.model.serialization.stand_ins import decoder_with_models
from skiplock.model.serialization.unknown_fields import first_unknown, quick_check
from skiplock.model.workflows.inputs import WHOLE

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_LONGEST_FIELD = 200
# In a class with any other name, Python would rename a field such as `__order`.
_STRUCT_NAME = "_"
_IF_DECORATED = (
    " If the function's decorator supplies an argument, Skiplock cannot see that. Use Inject(...) "
    "for that argument, or make the task a plain function that calls the decorated one."
)


class Supplied:
    """The base class of parameter defaults that the worker fills in. They are never stored."""


def is_depends(value: object) -> bool:
    return type(value).__module__.startswith("fastapi.") and hasattr(value, "dependency")


def resolve(owner: str, function: Callable[..., Any], annotation: Any) -> Any:
    """Evaluate one annotation alone, since others may name types imported only for checking."""
    if annotation is Parameter.empty:
        return Any
    holder = SimpleNamespace(__annotations__={"it": annotation})
    try:
        return get_type_hints(holder, _module_names(function), include_extras=True)["it"]
    except NameError as error:
        raise InvalidOption(
            f"{owner}: {error}. Annotations are used at run time, so import or define the type "
            "at the top level of the module."
        ) from None
    except Exception as error:
        raise InvalidOption(f"{owner}: cannot use the annotation {annotation!r}: {error}") from None


def _module_names(function: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _module_names(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__globals__", {})


class Arguments:
    """Stores a call's arguments as one JSON object, by name."""

    def __init__(self, owner: str, function: Callable[..., Any]) -> None:
        self._owner = owner
        self._signature = signature_of(function)
        self._advice = _IF_DECORATED if hides_parameters(function) else ""
        parameters = list(self._signature.parameters.values())
        stored = [p for p in parameters if not isinstance(p.default, Supplied)]
        # An argument that is left out stays out, so the function's own default applies.
        fields: list[Any] = [
            (p.name, self._annotation(function, p)) + (() if _is_required(p) else (UNSET,))
            for p in stored
        ]
        self.names = [p.name for p in stored]
        self.required = [field[0] for field in fields if field[-1] is not UNSET]
        self._by_name = all(p.kind in _BY_NAME for p in parameters)
        # The common case, where the struct's constructor binds arguments just as Python would.
        required = list(map(_is_required, stored))
        self._plain = (
            parameters[: len(stored)] == stored
            and all(p.kind is p.POSITIONAL_OR_KEYWORD for p in stored)
            and required == sorted(required, reverse=True)
        )
        self._positional = self._plain and all(required)
        # The function's own default would be the Field object, so pass the Field's default value.
        self._field_defaults = {p.name: p.default for p in stored if models.is_field(p.default)}
        struct = partial(
            msgspec.defstruct, _STRUCT_NAME, kw_only=not self._plain, forbid_unknown_fields=True
        )
        self._struct = annotation = struct(fields)
        decode = None
        if kinds := {name: kind for name, kind, *_ in fields if models.is_model(kind)}:
            raw: list[Any] = [(f[0], Raw, *f[2:]) if f[0] in kinds else f for f in fields]
            self._struct = struct(raw)
            decode = decoder_with_models(self._struct, kinds)
        self.shape = Shape(f"{owner}: the arguments", annotation, decode, self._advice)
        self._kinds = [field[1] for field in fields]
        # Made at the first decode, since a process that only enqueues needs neither. They are not
        # cached properties, because those slow down access to every attribute of the object.
        self._known_outline: Outline | None = None
        self._quick_check: Callable[[str | bytes], object] | None = self._first_quick_check

    @cached_property
    def partial_shape(self) -> Shape:
        """For a call that will get some of its arguments from other jobs."""
        fields = [(name, kind, UNSET) for name, kind in zip(self.names, self._kinds, strict=True)]
        return Shape(self.shape.subject, msgspec.defstruct(_STRUCT_NAME, fields, kw_only=True))

    def _annotation(self, function: Callable[..., Any], parameter: Parameter) -> Any:
        if parameter.name.startswith("__") and parameter.name.endswith("__"):
            raise InvalidOption(
                f"{self._owner}: rename the parameter `{parameter.name}`. Python reserves names "
                "that begin and end with two underscores."
            )
        try:
            kind = resolve(self._owner, function, parameter.annotation)
        except InvalidOption as error:
            raise InvalidOption(f"{error}{self._advice}") from None
        extras = getattr(kind, "__metadata__", ())
        if any(isinstance(extra, Supplied) or is_depends(extra) for extra in extras):
            raise InvalidOption(
                f"{self._owner}: write Inject(...) or Transaction(...) as the default of "
                f"`{parameter.name}` and not in Annotated, so that type checkers let callers leave "
                "it out."
            )
        if models.is_field(default := parameter.default):
            if getattr(default, "default_factory_takes_validated_data", False):
                raise InvalidOption(
                    f"{self._owner}: the default_factory of `{parameter.name}` must take no "
                    "arguments. To derive it from other arguments, do that in the function."
                )
            kind = Annotated[kind, default]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            kind = tuple[kind, ...]  # type: ignore[valid-type]
        elif parameter.kind is parameter.VAR_KEYWORD:
            kind = dict[str, kind]  # type: ignore[valid-type]
        return decodable(f"{self._owner}: the arguments", kind)

    def has_fixed_order(self) -> bool:
        """Whether equal arguments have the same JSON in every process."""
        return all(map(has_fixed_order, self._kinds))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The value that `shape` encodes."""
        try:
            if self._plain:
                return self._struct(*args, **kwargs)
            return self._struct(**self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            takes = ", ".join(self.names) or "no arguments"
            options = [name for name in kwargs if name in JOB_CHECKS and name not in self.names]
            hint = f". Pass options to using({options[0]}=...).enqueue(...)" if options else ""
            if self._advice and "missing" in str(error).lower():
                hint = f".{self._advice}"
            raise InvalidPayload(f"{self._owner} takes {takes}: {error}{hint}") from None

    def decode(
        self, payload: str | bytes, outputs: Collection[str] = ()
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments to call the function with.

        `outputs` names the arguments that are other jobs' results. A task may ignore their fields.
        Raises `UnknownArgument` if anything else would be dropped, and otherwise `InvalidPayload`
        if the payload does not fit.
        """
        try:
            values = msgspec.structs.astuple(self.shape.decode(payload))
        except InvalidPayload as error:
            self._refuse_unknown(payload, outputs, str(error))
            raise
        if check := self._quick_check:
            try:
                check(payload)
            except (msgspec.DecodeError, RecursionError):
                self._refuse_unknown(payload, outputs, "")
        if self._positional:
            return values, {}
        given = {k: v for k, v in zip(self.names, values, strict=True) if v is not UNSET}
        if self._field_defaults:
            left_out = (each for each in self._field_defaults.items() if each[0] not in given)
            given |= {name: models.default_of(field) for name, field in left_out}
        if self._by_name:
            return (), given
        bound = inspect.BoundArguments(self._signature, given)
        bound.apply_defaults()
        return bound.args, bound.kwargs

    def fingerprint(self) -> str:
        return fingerprint(self._outline())

    def keys(self) -> set[str] | None:
        """Every key that a payload can have if `decode` takes it, or None if it can have any."""
        return all_keys(self._outline())

    def _outline(self) -> Outline:
        if self._known_outline is None:
            self._known_outline = outline_of(self.shape.annotation)
        return self._known_outline

    def _first_quick_check(self, payload: str | bytes) -> None:
        self._quick_check = check = quick_check(self._outline())
        if check:
            check(payload)

    def _refuse_unknown(self, payload: str | bytes, outputs: Collection[str], refusal: str) -> None:
        try:
            given = msgspec.json.decode(payload)
            if not isinstance(given, dict):
                return
            given |= {name: None for name in given if name in outputs or WHOLE in outputs}
            path = first_unknown(self._outline(), given, refusal)
        except (ValueError, msgspec.DecodeError, RecursionError):
            return
        if path is not None:
            raise unknown_argument(self._owner, ".".join(path)) from None


def unknown_argument(owner: str, field: str) -> UnknownArgument:
    field = field[:_LONGEST_FIELD]
    return UnknownArgument(
        f"{owner}: the arguments have the unknown field `{field}`, which would be lost. "
        "Run a release of the task that takes it, or leave it out.",
        field,
    )


def _is_required(parameter: Parameter) -> bool:
    if models.is_field(parameter.default):
        return bool(parameter.default.is_required())
    return parameter.default is parameter.empty and parameter.kind not in VARIADIC


def result_shape(owner: str, function: Callable[..., Any]) -> Shape:
    annotation = resolve(owner, function, signature_of(function).return_annotation)
    return Shape(f"{owner}: the result", None if annotation in (NoReturn, Never) else annotation)
