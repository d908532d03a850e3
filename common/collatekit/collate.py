"""`Collate`: walk the samples' structure, and hand each field to its rule."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ._core.advice import explain
from ._core.advice.calls import Call, Rules, collate_call, dotted, overlap, written
from ._core.advice.findings import ITEMS
from ._core.columns import Columns
from ._core.convert import NUMBERS, describe, is_numeric
from ._core.errors import CollateError, Misfit, Place
from ._core.limits import MAX_DEPTH, check_nesting, too_deep
from ._core.paths import Route, Routes, one_letter_apart
from ._core.plain import Form, name_taken
from ._core.records import (
    Kept,
    fields_of,
    is_namedtuple,
    is_number_series,
    is_pydantic,
    is_record_on_request,
    rebuild,
    record_kind,
)
from .rules import Keep, Maybe, Pack, Pad, Stack
from .rules.base import AnyRule, Rule, apply_rule, check_rule
from .rules.sides import check_sides
from .rules.stack import stack_values

_STACK = Stack()
_STACKED = {Tensor, int, float, bool}


class Collate(Rule[Any]):
    """A picklable `collate_fn` that keeps the sample's structure and applies a rule per field.

    A sample may be a dict or any other mapping, a tuple, a list, a namedtuple, a dataclass, an
    attrs class or a pydantic model, nested in any way. A pandas row becomes a dict.

    A field with no rule is never padded. It is stacked as `default_collate` does it, except that:

    - A list inside a sample is one value, and is never transposed. Lists of numbers or tensors
      are stacked. Other lists, and lists that are empty in every sample, are kept per sample.
    - Tuples are records, which means that each position is a field, and they stay tuples. A list
      is a record if a rule's path enters it, or if it is the sample itself and holds anything but
      numbers of one type.
    - An attrs object, a pydantic model or a pandas Series of numbers is a record if a rule's path
      enters it, or if it is the sample itself. So is a pydantic model inside such a model.
      Elsewhere the objects are kept in a list, and the Series is a sequence of numbers.
    - Text, paths, dates and other objects are kept in a list.
    - Sparse tensors are stacked into a sparse COO tensor.

    The rules take tensors, NumPy arrays, lists, pandas Series and PIL images. An image becomes
    [C, H, W] in its own mode and depth. A tensor subclass becomes a plain tensor, since its
    metadata is one sample's. An empty sample takes its dtype and other dims from its batch mates,
    so give the rule a `dtype` if a whole batch can be empty.

    Nothing is broadcast, dropped or cut. Python floats, and integers among floats, take torch's
    default dtype unless the rule has a `dtype`. Where that would merge large values such as
    timestamps, or where any other default could spoil the data, a `CollateError` says what to pass.

    `DataLoader(pin_memory=True)` silently skips a dataclass, so give yours a `pin_memory` method.

    Args:
        rules: A dict from a field's path to its rule, or one rule for the whole sample. A path is
            a key ("x" or 0), keys joined by dots ("meta.boxes" or "0.2"), or a tuple of keys. A
            rule is `Pad`, `Pack`, `Resize`, `Stack`, `Keep`, `Maybe`, another `Collate`, or any
            function that takes the list of the field's values.
        skip_none: Whether to drop the samples that are None. If none is left, the batch is None.
        plain: Whether to give bare tensors in place of `Padded` and `Packed`, for `model(**batch)`.
            A `Maybe` field that no sample has is then None, unless it has a `shape`.
        masks: A dict from a field's path to the key under which its bool mask goes beside it, as
            in {"input_ids": "attention_mask"}. The mask of a packed field is [B, longest].

    >>> from collatekit import Pad
    >>> batch = Collate({"ids": Pad()})([{"ids": [5, 6], "y": 1}, {"ids": [7], "y": 0}])
    >>> batch["ids"].data.tolist(), batch["ids"].mask.tolist(), batch["y"].tolist()
    ([[5, 6], [7, 0]], [[True, True], [True, False]], [1, 0])
    """

    _form = Form()  # for a pickle that has none

    def __init__(
        self,
        rules: Mapping[Any, AnyRule] | AnyRule | None = None,
        *,
        skip_none: bool = False,
        plain: bool = False,
        masks: Mapping[Any, Hashable] | None = None,
    ) -> None:
        if not isinstance(masks, Mapping | None) or () in (masks or {}):
            raise CollateError(
                f"Collate got masks={masks!r}.\n"
                "Fix: map each field to its mask's key, as in {'input_ids': 'attention_mask'}."
            )
        self._form = Form(plain, Routes(Route.parse(*entry) for entry in (masks or {}).items()))
        self.rules = rules
        self.skip_none = skip_none
        by_path = rules if isinstance(rules, Mapping) else {} if rules is None else {(): rules}
        for path, rule in by_path.items():
            check_rule(rule, "The rule" if path == () else f"The rule for {path!r}")
        self._routes = Routes(Route.parse(path, rule) for path, rule in by_path.items())

    @property
    def _settings(self) -> dict[str, Any]:
        masks = {route.path: route.rule for route in self._form.masks}
        return {"skip_none": self.skip_none, "plain": self._form.plain, "masks": masks}

    def __call__(self, values: Sequence[Any]) -> Any:
        """Return the batch for `values`, which is a list of samples."""
        return self._form(self._with_containers(values))

    def collate(self, values: list[Any], place: Place) -> Any:
        batch = self._collate_samples(values, self._form.announce(place))
        return self._form(self._checked(batch, place), place.path)

    def _checked(self, batch: Any, place: Place) -> Any:
        if self._form.plain:
            check_sides(batch, place)
        return batch

    def _with_containers(self, values: Sequence[Any]) -> Any:
        if isinstance(values, Mapping):
            raise CollateError(
                "Collate got one mapping, and needs a list of samples.\n"
                "Fix: give the DataLoader a batch_size or a batch_sampler; with batch_size=None "
                "it passes single samples."
            )
        place = self._form.announce(Place())
        try:
            is_table = isinstance(values, Columns) and values.untouched
            if is_table and all(route.rest for route in self._routes):
                batch = _collate_columns(values, self._routes, place)  # type: ignore[arg-type]
                return self._checked(batch, place)
            values = list(values)
            if not values and not self.skip_none:
                raise CollateError(
                    "Collate got no samples.\nFix: have the sampler skip empty batches."
                )
            return self._checked(self._collate_samples(values, place), place)
        except Misfit as misfit:
            if misfit.path in [(*route.rest[:-1], route.rule) for route in self._form.masks]:
                raise name_taken(misfit.path[-1], Place(misfit.path[:-1])) from None
            samples, ruled = list(values), [dotted(route.rest) for route in self._routes]
            write = partial(self._mended, samples)
            raise explain(misfit, samples, write, ruled, optional_fields(self)) from None

    def _mended(self, samples: list[Any], advised: Rules) -> Call:
        """These rules, with the advised ones put in field by field until the samples fit."""
        rules: dict[Hashable, Any] = {route.path: route.rule for route in self._routes}
        mended = set[Any]()
        while (path := _misfit(collate_call(rules, **self._settings), samples)) not in (
            None,
            *mended,
        ):
            mended.add(path)
            field = dotted(path)
            own = [rules.pop(r.path, None) for r in self._routes if overlap(dotted(r.rest), field)]
            new = {p: rule for p, rule in advised.items() if overlap(dotted(p), field)}
            if len(own) == len(new) == 1 and isinstance(own[0], Rule):
                new = {p: own[0].carry_over(rule) for p, rule in new.items()}
            rules |= {written(p): rule for p, rule in new.items()}
        return collate_call(rules, **self._settings)

    def _collate_samples(self, values: list[Any], place: Place) -> Any:
        if self.skip_none:
            positions = [i for i, sample in enumerate(values) if sample is not None]
            if not positions:
                return None
            values, name = [values[i] for i in positions], place.name
            place = place._replace(name=lambda i: name(positions[i]))
        elif type(None) in set(map(type, values)) and not isinstance(self.rules, Keep | Maybe):
            position = next(i for i, sample in enumerate(values) if sample is None)
            raise place.error(
                f"{place.name(position)} is None.",
                "to drop such samples, use Collate(skip_none=True).",
                cause="__getitem__ returned None, or has a path with no return.",
            )
        if not values:  # Pack(Collate()) on a batch whose lists are all empty
            return _without_samples(self._routes, place)
        return _collate(values, self._routes, place, is_sample=True)

    def __repr__(self) -> str:
        arguments = [] if self.rules is None else [repr(self.rules)]
        arguments += [f"{name}={value!r}" for name, value in self._settings.items() if value]
        return f"Collate({', '.join(arguments)})"


def optional_fields(rule: Any, path: tuple[Hashable, ...] = ()) -> list[str]:
    """The dotted paths that have `Maybe`, so that advice doesn't take their absence for a fault."""
    if isinstance(rule, Collate):
        return [p for r in rule._routes for p in optional_fields(r.rule, (*path, *r.rest))]
    if isinstance(rule, Maybe):
        return [dotted(path), *optional_fields(rule.rule, path)]
    return optional_fields(rule.each, (*path, ITEMS)) if isinstance(rule, Pack) else []


def build(call: Call) -> Any:
    """The rule that advice describes."""
    classes = {cls.__name__: cls for cls in (Collate, Keep, Maybe, Pack, Pad, Stack)}
    return call.fold(lambda name, inner, settings: classes[name](*inner, **settings))


def _misfit(call: Call, samples: list[Any]) -> Any:
    """The path of the first field that doesn't fit, or None."""
    try:
        build(call).collate(samples, Place())
    except Exception as error:  # another fault, as in a user's own function, is the next error's
        return error.path if isinstance(error, Misfit) else None
    return None


def _collate(values: list[Any], routes: Routes, place: Place, is_sample: bool = False) -> Any:
    for route in routes:
        if not route.rest:
            if len(routes) > 1:
                raise place.error(
                    f"the rules for {' and '.join(repr(r.path) for r in routes)} overlap.",
                    "give a field one rule, or give its parts one each.",
                )
            return apply_rule(route.rule, values, place)

    types = set(map(type, values))
    if types == {dict}:
        return _collate_records(values, routes, place, same_type=True)
    if not routes and types <= _STACKED:
        return stack_values(values, None, None, place)
    if not routes and types == {str}:
        return Kept(values)
    # Like a list, these are records only as the sample itself, or where a rule's path enters.
    if not (routes or is_sample) and (
        any(map(is_record_on_request, types)) or any(map(is_number_series, values))
    ):
        return _collate_without_rule(values, place)
    kinds = {list if issubclass(cls, list) else record_kind(cls) for cls in types}
    if kinds == {list}:
        if routes or (is_sample and not all(map(_is_numbers_of_one_type, values))):
            return _collate_records(values, routes, place, same_type=True)
    elif len(kinds) == 1 and kinds != {None}:
        return _collate_records(values, routes, place, same_type=len(types) == 1)
    elif not kinds <= {list, None}:
        raise _different_kinds(values, [record_kind(type(value)) for value in values], place)
    if routes:
        position = next(i for i, value in enumerate(values) if not isinstance(value, list))
        raise _no_fields(values[position], routes[0], place, position)
    return _collate_without_rule(values, place)


def _collate_records(values: list[Any], routes: Routes, place: Place, same_type: bool) -> Any:
    if len(place.path) > MAX_DEPTH:
        raise too_deep(place, 0)
    first = values[0]
    records = values if same_type and type(first) is dict else _fields(values, place)
    if isinstance(first, Mapping) and any(isinstance(route.rule, Maybe) for route in routes):
        records = _with_optional_keys(records, routes, place)
    keys = tuple(records[0])
    # Equal counts, and no KeyError below, mean equal keys. A defaultdict would invent them.
    if len(set(map(len, records))) > 1:
        raise _different_fields(values, records, place)
    try:
        columns = [[record[key] for record in records] for key in keys]
    except KeyError:
        raise _different_fields(values, records, place) from None

    onward = routes.onward(keys, is_namedtuple(type(first)), place)
    fields, in_model = {}, type(first) is not dict and is_pydantic(type(first))
    for key, column in zip(keys, columns, strict=True):
        is_part_of_sample = in_model and is_pydantic(type(column[0]))
        fields[key] = _collate(column, onward[key], place.child(key), is_part_of_sample)
    return fields if isinstance(first, Mapping) and not same_type else rebuild(first, fields)


def _with_optional_keys(
    records: list[dict[Any, Any]], routes: Routes, place: Place
) -> list[dict[Any, Any]]:
    """With None for each missing key that has `Maybe`, even if it is missing from all."""
    seen, optional = {key for record in records for key in record}, []
    for route in routes:
        if isinstance(route.rule, Maybe):
            steps = {key: step for key in seen if (step := route.through(key))}
            optional += [key for key, step in steps.items() if not step.rest]
            if len(route.rest) == 1 and not steps:
                _check_spelling(route, seen, routes, place)
                optional.append(route.rest[0])
    return [record | {key: record.get(key) for key in optional} for record in records]


def _check_spelling(absent: Route, keys: set[Any], routes: Routes, place: Place) -> None:
    """A misspelt path under `Maybe` would pass for a field that no sample has."""
    [name] = absent.rest
    for key in sorted(key for key in keys if isinstance(key, str)):
        is_close = isinstance(name, str) and one_letter_apart(name, key)
        if is_close and not any(route.through(key) for route in routes):
            raise place.error(
                f"the rule for {absent.path!r} matches no field of this batch, and {key!r}, which "
                "is one letter away, has no rule.",
                f"did you mean {key!r}? If they are two fields, give {key!r} a rule of its own, "
                "such as Stack() or Keep().",
            )


def _collate_columns(columns: Columns, routes: Routes, table: Place) -> dict[str, Any]:
    fields = {}
    for name, onward in routes.onward(tuple(columns.names), False, table).items():
        place, batch = table.child(name), None
        rule = onward[0].rule if len(onward) == 1 and not onward[0].rest else None
        rule = rule if onward else _STACK
        if isinstance(rule, Rule) and (flat := columns.flat(str(name))):
            batch = rule.collate_flat(flat, place)
        fields[str(name)] = (
            _collate(columns.values(str(name)), onward, place) if batch is None else batch
        )
    return fields


def _fields(values: list[Any], place: Place) -> list[dict[Any, Any]]:
    records = [dict(fields_of(value)) for value in values]
    for position, (value, record) in enumerate(zip(values, records, strict=True)):
        if hasattr(value, "iloc") and len(value) != len(record):
            raise place.error(
                f"{place.name(position)} is a pandas row with two columns of one name.",
                "rename one of them.",
            )
    return records


def _collate_without_rule(values: list[Any], place: Place) -> Any:
    verdicts = [_holds_numbers(value, place, i) for i, value in enumerate(values)]
    if True not in verdicts:
        return Kept(values)
    for position, value in enumerate(values):
        if verdicts[position] is False and value is not None:  # None has an error of its own
            raise _different_kinds(values, [verdict is False for verdict in verdicts], place)
    return stack_values(values, None, None, place)


def _holds_numbers(value: Any, place: Place, position: int) -> bool | None:
    """Whether `value` is to be stacked. None for a list with nothing in it to tell by."""
    if not isinstance(value, list):
        return is_numeric(value)
    types = set(map(type, value))
    if types and types <= {int, float, bool}:
        return True
    if types == {str}:
        return False
    check_nesting(value, place, position)
    verdicts = {_holds_numbers(item, place, position) for item in value if item is not None}
    return False if False in verdicts else True if True in verdicts else None


def _is_numbers_of_one_type(sample: list[Any]) -> bool:
    types = set(map(type, sample))
    return len(types) <= 1 and all(issubclass(cls, NUMBERS) for cls in types)


def _without_samples(routes: Sequence[Route], place: Place) -> Any:
    """With no sample to look at, the rules are all that is known of the structure."""
    onward: dict[Hashable, list[Route]] = {}
    for route in routes:
        if not route.rest:
            return apply_rule(route.rule, [], place)
        onward.setdefault(route.rest[0], []).append(route._replace(rest=route.rest[1:]))
    return {key: _without_samples(below, place.child(key)) for key, below in onward.items()}


def _no_fields(value: Any, route: Route, place: Place, position: int) -> CollateError:
    key = route.rest[0]
    fix = "correct the path. A rule for the whole sample needs none, as in Collate(Pad())."
    if isinstance(key, str) and hasattr(value, key) and not is_numeric(value):
        fix = (
            f"return a dict from __getitem__ in its place, as in {{{key!r}: value.{key}}}, or "
            f"make {type(value).__name__} a dataclass."
        )
    return place.error(
        f"the rule for {route.path!r} matches no field: {place.name(position)} is "
        f"{describe(value)}, which has no fields.",
        fix,
    )


def _different_kinds(values: list[Any], kinds: list[Any], place: Place) -> CollateError:
    other = next(i for i, kind in enumerate(kinds) if kind != kinds[0])
    first, second = describe(values[0]), describe(values[other])
    why = ", and only one of them is all numbers" if first == second else ""
    return place.misfit(f"{place.name(0)} is {first} but {place.name(other)} is {second}{why}.")


def _different_fields(
    values: list[Any], records: list[dict[Any, Any]], place: Place
) -> CollateError:
    other = next(i for i, record in enumerate(records) if record.keys() != records[0].keys())
    if isinstance(values[0], tuple | list):
        return place.misfit(
            f"{place.name(0)} has {len(values[0])} items but {place.name(other)} has "
            f"{len(values[other])}. With no rule, a tuple, or a list that is the sample itself, "
            "is a record with fixed fields."
        )
    has, lacks = (0, other) if records[0].keys() - records[other].keys() else (other, 0)
    key = next(key for key in records[has] if key not in records[lacks])
    return place.misfit(
        f"the key {key!r} is in {place.name(has)} but missing from {place.name(lacks)}."
    )
