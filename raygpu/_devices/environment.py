"""Changing environment variables so that the change can be undone, and keeping a script from changing them."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar

Values = Mapping[str, str | None]

_ours: ContextVar[bool] = ContextVar("raygpu writes", default=False)


def set_variables(values: Values) -> Callable[[], None]:
    """Change the environment. Returns the undoing, which leaves alone what has been changed since."""
    before = {name: os.environ.get(name) for name in values}
    _write(values)
    return lambda: _write({name: old for name, old in before.items() if os.environ.get(name) == values[name]})


def _write(values: Values) -> None:
    token = _ours.set(True)
    try:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    finally:
        _ours.reset(token)


def keep(names: Collection[str], refused: Callable[[str, str | None], None]) -> None:
    """From now on only `set_variables` changes these. Other attempts are passed to `refused`, and have no effect."""

    class Environment(type(os.environ)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            if name not in names or _ours.get():
                super().__setitem__(name, value)
            elif value != self.get(name):
                refused(name, value)

        def __delitem__(self, name: str) -> None:
            if name not in names or _ours.get() or name not in self:
                super().__delitem__(name)
            else:
                refused(name, None)

        def clear(self) -> None:  # the inherited one would wait for ever for the kept names to go
            for name in list(self):
                del self[name]

        def __reduce__(self) -> tuple[object, ...]:  # a function that mentions os.environ may be sent to a worker
            return eval, ("__import__('os').environ",)

    os.environ.__class__ = Environment
