"""Writes TOML, which Python's library can only read."""

from __future__ import annotations

import re
from typing import Any

ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


class NotTomlError(Exception):
    pass


def dumps(document: dict[str, Any]) -> str:
    """Keys are sorted, so that the order of variables does not count as a change."""
    loose = ""
    sections = ""
    for name, value in _sorted(document):
        if isinstance(value, dict):
            sections += f"\n[{_key(name)}]\n{_body(value, name)}"
        elif _is_tables(value):
            for index, table in enumerate(value):
                sections += f"\n[[{_key(name)}]]\n{_body(table, f'{name}[{index}]')}"
        else:
            loose += _body({name: value}, "")
    return loose + sections


def _sorted(table: dict[Any, Any]) -> list[tuple[str, Any]]:
    return sorted(((str(key), value) for key, value in table.items()), key=lambda pair: pair[0])


def _is_tables(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _body(table: dict[str, Any], path: str) -> str:
    text = ""
    for key, value in _sorted(table):
        where = f"{path}.{key}" if path else key
        if _is_tables(value):
            items = "".join(f"  {_value(item, f'{where}[{i}]')},\n" for i, item in enumerate(value))
            text += f"{_key(key)} = [\n{items}]\n"
        else:
            text += f"{_key(key)} = {_value(value, where)}\n"
    return text


def _value(value: object, path: str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, float)):
        return repr(value)
    if isinstance(value, str):
        return _string(value)
    if isinstance(value, list):
        return "[" + ", ".join(_value(item, f"{path}[{i}]") for i, item in enumerate(value)) + "]"
    if isinstance(value, dict):
        pairs = [f"{_key(key)} = {_value(item, f'{path}.{key}')}" for key, item in _sorted(value)]
        return "{ " + ", ".join(pairs) + " }" if pairs else "{}"
    # Leaving a null out would change the meaning: `mig_devices` counts by being there.
    raise NotTomlError(f"{path} has no value that TOML can hold; give it one, or remove the key")


def _key(key: str) -> str:
    return key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else _string(key)


def _string(text: str) -> str:
    escaped = (ESCAPES.get(c) or (c if c.isprintable() else f"\\U{ord(c):08X}") for c in text)
    return '"' + "".join(escaped) + '"'
