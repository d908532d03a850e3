"""Tell whether a size is hashed for `functools.lru_cache`, or for a dict or a set.

Sizes that differ between the samples match no number. For a cache that is a harmless miss: the
function runs, and gives the same result. But `length in {3, 5}` and `table.get(length)` would
silently go the wrong way. `__hash__` isn't told who asks, and the cache is written in C, so the
only evidence is the Python frame that called it.
"""

import dis
import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_CachedFunction = type(lru_cache(len))
_LOOKUPS = {"get", "setdefault", "pop", "add", "set", "frozenset", "dict", "Counter"}
_KNOWN_CALLS: set[tuple[CodeType, int]] = set()  # einops makes one in every layer


def is_calling_lru_cache(frame: FrameType) -> bool:
    """Whether the frame is in a call, names a cached function, and names no other use of a key."""
    code = frame.f_code
    if (code, frame.f_lasti) in _KNOWN_CALLS:
        return True
    steps = [step for step in dis.get_instructions(code) if step.offset <= frame.f_lasti]
    if "CALL" not in steps[-1].opname or _LOOKUPS.intersection(code.co_names):
        return False
    values: list[Any] = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
    values += [inspect.getattr_static(x, name, None) for x in values for name in code.co_names]
    values += [x.__func__ for x in values if type(x) in (staticmethod, classmethod)]
    if _CachedFunction not in map(type, values):
        return False
    _KNOWN_CALLS.add((code, frame.f_lasti))
    return True
