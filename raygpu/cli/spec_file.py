"""Spec files as people save them, in YAML or JSON. Every ValueError here is fit to show."""

from __future__ import annotations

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
    try:
        return parse(data.decode(json.detect_encoding(data)))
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
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        number = mark.line if mark else 0
        shown = "".join(text.splitlines()[number : number + 1]).strip()[:60]
        raise ValueError(f"line {number + 1}: {error.problem}" + (f": {shown!r}" if shown else "")) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise ValueError(f"line {line} holds a control character") from None
    if len(documents) != 1:
        raise ValueError("it holds several documents" if documents else "it is empty")
    if not isinstance(documents[0], dict):
        raise ValueError("it must map fields to values, as in `device_ids: [2, 3]`")
    return documents[0]


class _Loader(yaml.composer.Composer, yaml.CBaseLoader):
    """It adds the limits, and refuses a key that is given twice.

    The parser is libyaml's, which accepts more, such as the byte order mark where two files were joined.
    """

    def __init__(self, text: str) -> None:
        yaml.CBaseLoader.__init__(self, text)
        super().__init__()
        self._depth = self._size = self._count = 0
        self._expanded: dict[Any, tuple[int, int]] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        line, is_alias = f"line {event.start_mark.line + 1}", isinstance(event, yaml.AliasEvent)
        if is_alias and event.anchor not in self.anchors:
            raise ValueError(f"{line}: the alias {event.anchor!r} has no anchor before it")
        if self._depth > _MAX_DEPTH:
            raise ValueError(f"{line}: it is nested more deeply than any spec")
        before = self._size, self._count
        size, count = self._expanded[self.anchors[event.anchor]] if is_alias else (len(getattr(event, "value", "")), 1)
        self._depth, self._size, self._count = self._depth + 1, self._size + size, self._count + count
        if self._size > MAX_BYTES or self._count > _MAX_VALUES:
            raise ValueError(f"{_TOO_LARGE}, or past {_MAX_VALUES:,} values")
        # An anchor is noted only at its node's end, so that it can be defined again, and no value can hold itself.
        anchor = None
        if not is_alias:
            anchor, event.anchor = event.anchor, None
        node = super().compose_node(parent, index)
        if anchor:
            self.anchors[anchor] = node
        self._depth, self._expanded[node] = self._depth - 1, (self._size - before[0], self._count - before[1])
        return node

    def construct_scalar(self, node: Any) -> Any:
        return None if not node.style and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        mapping = {}
        for key, value in node.value:
            name, line = self.construct_object(key), f"line {key.start_mark.line + 1}"
            if not isinstance(name, str) or name in mapping:
                raise ValueError(
                    f"{line}: {name!r} is given twice" if isinstance(name, str) else f"{line}: a key must be a name"
                )
            mapping[name] = self.construct_object(value)
        return mapping
