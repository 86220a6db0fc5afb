"""Spec files as people save them, in YAML or JSON. Every ValueError here is fit to show."""

from __future__ import annotations

import codecs
import contextlib
import json
from typing import Any

import yaml

MAX_BYTES = 1_000_000
_MAX_DEPTH = 8
_MAX_VALUES = 10_000
_TOO_LARGE = "it is larger than 1 MB, or expands past that"
_NULLS = ("", "~", "null", "Null", "NULL")


def read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(error.strerror) from None
    if len(data) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return parse(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8; save the file in that encoding") from None


def parse(text: str) -> dict[str, Any]:
    """A mapping whose scalars are left as text for GpuSpec to read, since YAML takes `010` for 8 and `1:2` for 62."""
    text = text.replace("\N{NO-BREAK SPACE}", " ").replace("\t", " ").rstrip("\x1a")
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        text = " ".join(text.splitlines())  # JSON allows a line break before a colon, and YAML does not
    try:
        value = _Builder(text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        shown = "".join(text.splitlines()[number : number + 1]).strip()[:60]
        raise ValueError(f"line {number + 1}: {error.problem}" + (f": {shown!r}" if shown else "")) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} holds a control character") from None
    if value is None:
        raise ValueError("it is empty")
    if not isinstance(value, dict):
        raise ValueError("it must map fields to values, as in `device_ids: [2, 3]`")
    return value


class _Builder:
    """Builds from the parser's events, so that size and depth are known before anything has expanded."""

    def __init__(self, text: str) -> None:
        self._events = yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._size = self._count = 0

    def document(self) -> Any:
        documents = [self._value(next(self._events), 0) for e in self._events if isinstance(e, yaml.DocumentStartEvent)]
        documents = [each for each in documents if each is not None]
        if len(documents) > 1:
            raise ValueError("it holds several documents")
        return documents[0] if documents else None

    def _grow(self, size: int, count: int) -> None:
        self._size, self._count = self._size + size, self._count + count
        if self._size > MAX_BYTES or self._count > _MAX_VALUES:
            raise ValueError(f"{_TOO_LARGE}, or past {_MAX_VALUES:,} values")

    def _value(self, event: Any, depth: int) -> Any:
        line = f"line {_line(event)}"
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise ValueError(f"{line}: the alias {event.anchor!r} has no anchor before it")
            value, size, count = self._anchors[event.anchor or ""]
            self._grow(size, count)
            return value
        if depth > _MAX_DEPTH:
            raise ValueError(f"{line}: it is nested more deeply than any spec")
        size, count = self._size, self._count
        self._grow(len(getattr(event, "value", "")), 1)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        else:
            items = []
            while not isinstance(following := next(self._events), yaml.CollectionEndEvent):
                items.append((_line(following), self._value(following, depth + 1)))
            value = _mapping(items) if isinstance(event, yaml.MappingStartEvent) else [each for _, each in items]
        if event.anchor:
            self._anchors[event.anchor] = value, self._size - size, self._count - count
        return value


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _mapping(items: list[tuple[int, Any]]) -> dict[str, Any]:
    mapping = {}
    for (line, key), (_, value) in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise ValueError(f"line {line}: a key must be a name")
        if key in mapping:
            raise ValueError(f"line {line}: {key!r} is given twice")
        mapping[key] = value
    return mapping
