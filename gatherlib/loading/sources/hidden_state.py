"""Looks through what a function can reach, for something that each call of it would advance."""

import inspect
import itertools
import random
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch

from gatherlib.payload.containers import SCALARS

_GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    itertools.count,
    itertools.cycle,
)
_MOST_OBJECTS = 20_000


def may_hold_a_generator(function: Any) -> bool:
    """Return True too if there is more than can be searched quickly."""
    inner = function.func if isinstance(function, partial) else function
    packages = {"__main__", package_of(inner)}
    seen, waiting = {id(function): function}, [function]
    while waiting and len(seen) < _MOST_OBJECTS:
        for value in _held_by(waiting.pop(), packages):
            if isinstance(value, _GENERATORS):
                return True
            if type(value) not in SCALARS and id(value) not in seen:
                seen[id(value)] = value
                waiting.append(value)
    return bool(waiting)


def _held_by(value: Any, packages: set[str]) -> Iterable[Any]:
    """Data is followed anywhere. Code is followed only within `packages`."""
    if isinstance(value, (list, tuple, dict)):
        return list(value.values() if isinstance(value, dict) else value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__self__, value.__func__
    if inspect.isfunction(value):
        return _named_by(value) if package_of(value) in packages else ()
    if inspect.isclass(value):
        return [*vars(value).values(), *value.__bases__] if package_of(value) in packages else ()
    if inspect.ismodule(value) or package_of(value) == "logging":
        return ()
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _named_by(function: Any) -> list[Any]:
    values, codes = [function.__defaults__, function.__kwdefaults__], [function.__code__]
    for code in codes:  # Comprehensions and lambdas in it have code of their own.
        codes += filter(inspect.iscode, code.co_consts)
        values += map(function.__globals__.get, code.co_names)
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def package_of(value: Any) -> str:
    """Return the top-level package of a function or a class, or of another value's class."""
    is_code = inspect.isroutine(value) or inspect.isclass(value)
    return str(getattr(value if is_code else type(value), "__module__", "")).partition(".")[0]
