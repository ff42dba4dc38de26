"""Brings tools and calls of them into one form: OpenAI's, with a call's arguments as an object."""

import json
from typing import Any

from stretto.data.records.values import Struct, as_list, as_text, is_empty, unquote
from stretto.errors import StrettoError

type Tool = dict[str, Any]
type Call = dict[str, Any]


def read_tools(value: Any, place: str, bare: bool = False) -> list[Tool]:
    """With `bare`, a tool may be just a function's schema, as in ShareGPT."""
    tools = [_without_gained_keys(tool, place) for tool in _objects(value, "tools", place)]
    _check(tools, "tools", place)
    return [wrapped(tool) for tool in tools] if bare else tools


def read_calls(value: Any, tools: list[Tool], place: str) -> list[Call]:
    calls = [_call(given, tools, place) for given in _objects(value, "tool_calls", place)]
    _check(calls, "tool_calls", place)
    return calls


def wrapped(tool: Tool) -> Tool:
    return tool if "function" in tool or "name" not in tool else {"type": "function", "function": tool}


def function_of(tool: Tool) -> dict[str, Any]:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def _objects(value: Any, name: str, place: str) -> list[dict[str, Any]]:
    value = unquote(value, place)
    items = [value] if isinstance(value, dict) else as_list(value, name, place)
    objects = []
    for given in items:
        item = unquote(given, place)
        if not isinstance(item, dict) and not is_empty(item):
            raise StrettoError(f"{place}: {name!r} must hold JSON objects, not {given!r:.60}.")
        if isinstance(item, dict) and not all(map(is_empty, item.values())):
            objects.append(item)
    return objects


def _check(objects: list[dict[str, Any]], name: str, place: str) -> None:
    try:
        as_text(json.dumps(objects, ensure_ascii=False), name, place)
    except TypeError as error:
        raise StrettoError(f"{place}: {name!r} must hold plain JSON values ({error}).") from None


def _without_gained_keys(schema: Any, place: str, key: str = "") -> Any:
    """A tool as it was written. No parameter's schema is null, even in a JSON file made from a table."""
    if isinstance(schema, list):
        return [_without_gained_keys(item, place) for item in schema]
    if key == "parameters":
        schema = unquote(schema, place)
    if not isinstance(schema, dict):
        return schema
    return {
        name: _without_gained_keys(value, place, name if key != "properties" else "")
        for name, value in schema.items()
        if value is not None
        or (name in ("default", "const") and key != "properties" and not isinstance(schema, Struct))
    }


def _call(given: dict[str, Any], tools: list[Tool], place: str) -> Call:
    nested = unquote(given.get("function"), place)
    function = nested if isinstance(nested, dict) else given
    name = as_text(function.get("name"), "name", place)
    if not name:
        raise StrettoError(f"{place}: each tool call needs a 'name', unlike {given!r:.80}.")
    written = function.get("arguments")
    if is_empty(written):
        written = function.get("parameters")  # Llama's word for them
    arguments = {} if is_empty(written) else unquote(written, place)
    if not isinstance(arguments, dict) and not is_empty(arguments):
        raise StrettoError(
            f"{place}: the arguments of the call to {name!r} must be a JSON object, or a string that holds "
            f"one, not {written!r:.60}."
        )
    schemas = (function_of(tool).get("parameters") for tool in tools if function_of(tool).get("name") == name)
    others = {
        key: value
        for key, value in given.items()
        if key not in ("type", "function", "name", "arguments", "parameters") and not is_empty(value)
    }
    arguments = _as_written(arguments or {}, next(schemas, None))
    return {**others, "type": "function", "function": {"name": name, "arguments": arguments}}


def _as_written(value: Any, schema: Any, stored: bool = False) -> Any:
    """An argument without what a table added. `stored` is true inside an Arrow struct."""
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [_as_written(item, schema.get("items"), stored) for item in value]
    if stored and isinstance(value, float) and value.is_integer() and schema.get("type") == "integer":
        return int(value)
    if not isinstance(value, dict):
        return value
    stored = isinstance(value, Struct)
    properties, required = schema.get("properties"), schema.get("required")
    declared = properties if isinstance(properties, dict) else value

    def is_meant(key: str) -> bool:
        """Whether a null is the caller's own."""
        return (isinstance(required, list) and key in required) if stored else key in declared

    kept = {
        key: _as_written(item, properties.get(key) if isinstance(properties, dict) else None, stored)
        for key, item in value.items()
        if item is not None or is_meant(key)
    }
    return Struct(kept) if stored and len(kept) > 1 else kept  # its keys may have had another order
