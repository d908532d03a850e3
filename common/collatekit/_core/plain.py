"""Turn a collated batch into what `model(**batch)` takes: bare tensors, and masks by name."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from .errors import CollateError, Place
from .nested import children, mapped
from .paths import Routes
from .records import Container, Kept, is_namedtuple, rebuild


class Form(NamedTuple):
    """What is done to a batch after its rules."""

    plain: bool = False
    masks: Routes = Routes()

    def __call__(self, batch: Any, path: tuple[Hashable, ...] = ()) -> Any:
        if batch is not None:
            batch = with_masks(batch, self.masks, Place(path))
        return bare(batch) if self.plain else batch

    def announce(self, place: Place) -> Place:
        """The place, telling the rules below it if their results will be bare tensors."""
        if not self.plain and place.masked is None:
            return place
        masked = [".".join(map(str, place.path + route.rest)) for route in self.masks]
        if not self.plain:  # a Collate around this one makes them bare, and has masks of its own
            masked += place.masked or ()
        return Place(place.path, place.name, tuple(masked))


def bare(batch: Any) -> Any:
    """The batch with each container's own tensor in its place, or None for an absent field."""

    def contents(part: Any) -> Any:
        if not isinstance(part, Container):
            return part
        return bare(part._contents()) if part._absent is None else None

    return mapped(batch, contents)


def name_taken(name: Hashable, place: Place) -> CollateError:
    return CollateError(
        f"{place.child(name).prefix}masks= would write a mask here, but the samples have this "
        "field already.\nFix: give the mask another name, or remove the field from the samples. "
        f"To keep theirs, leave it out of masks= and give it a rule: {name!r}: Pad()."
    )


def with_masks(batch: Any, names: Routes, place: Place) -> Any:
    """Each route leads to a field, and holds the name under which its mask goes beside it."""
    if not names:
        return batch
    fields = children(batch)
    if fields is None or isinstance(batch, Kept):
        raise CollateError(
            f"{place.prefix}masks= names {names[0].path!r}, but there are no fields here.\n"
            "Fix: correct the path, and return a dict from __getitem__."
        )
    result, taken = {}, set(fields)
    onward = names.onward(tuple(fields), is_namedtuple(type(batch)), place, "mask")
    for key, field in fields.items():
        deeper = Routes(route for route in onward[key] if route.rest)
        result[key] = with_masks(field, deeper, place.child(key))
        for name in (route.rule for route in onward[key] if not route.rest):
            if name in taken:
                raise name_taken(name, place)
            if not (isinstance(batch, Mapping) and isinstance(field, Container)):
                raise CollateError(
                    f"{place.child(key).prefix}masks= can't put a mask beside this field.\n"
                    "Fix: it must be in a dict, and have the rule Pad(), Pack() or Maybe()."
                )
            result[name] = field._plain_mask(place.child(key))
            taken.add(name)
    return rebuild(batch, result)
