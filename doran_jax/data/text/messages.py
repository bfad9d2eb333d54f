"""Conversations in their common spellings, read into the form that transformers' chat templates take."""

import ast
import json
import math
import re
from typing import Any, NamedTuple

from doran_jax.data.json_rows import with_numbers
from doran_jax.data.row_notes import BadRow, require_of_row
from doran_jax.data.tables import MAX_CELL_CHARACTERS, is_blank

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "chatgpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = ("weight", "loss_weight", "train", "training", "loss_mask")
KNOWN_KEYS = {
    *("role", "from", "content", "value", "name", "tool_calls", "function_call", "tool_call_id", "masked"),
    *REASONING_KEYS,
    *WEIGHT_KEYS,
}
SWITCHES = {"1": True, "1.0": True, "true": True, "0": False, "0.0": False, "false": False}


class Turn(NamedTuple):
    message: Message
    taught: bool = True
    """Whether a reply is to be learned."""
    unused_keys: tuple[str, ...] = ()


def as_text(value: Any, what: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"{what} must be text, not a {type(value).__name__}.")
    if len(value) > MAX_CELL_CHARACTERS:
        raise BadRow(f"{what} is over the limit of {MAX_CELL_CHARACTERS:,} characters.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise BadRow(f"{what} holds half of a surrogate pair, which is not a character.") from None
    return str(value)


def holds_messages(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, str) and bool(re.match(r"""\[\s*\{\s*["'](role|content)["']\s*:""", value))


def read_turns(value: Any, column: str) -> list[Turn]:
    entries = _structure(value, column)
    are_messages = isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)
    require_of_row(are_messages, f"{column} must be a list of objects with a role and a content.")
    return [_turn(entry, f"message {number}") for number, entry in enumerate(entries, start=1)]


def read_history(value: Any) -> list[Turn]:
    """Alpaca's earlier questions and replies, in pairs, or a list of messages."""
    entries = [] if is_blank(value) else _structure(value, "history")
    if not holds_messages(entries):
        are_pairs = isinstance(entries, list) and all(isinstance(p, list | tuple) and len(p) == 2 for p in entries)
        require_of_row(are_pairs, "history must be a list of pairs, each a question and its reply.")
        entries = [{"role": r, "content": c} for pair in entries for r, c in zip(("user", "gpt"), pair, strict=True)]
    return read_turns(entries, "history")


def read_tools(value: Any) -> list[dict[str, Any]]:
    """A bare function's schema gets the wrapper of OpenAI's format."""
    entries = [] if is_blank(value) else _structure(value, "tools")
    require_of_row(isinstance(entries, list), "tools must be a list of functions.")
    schemas = [_structure(entry, "tools") for entry in entries]
    require_of_row(all(isinstance(schema, dict) for schema in schemas), "tools must be a list of functions.")
    as_text(json.dumps(schemas, ensure_ascii=False, default=str), "tools")
    return [with_numbers(s if "function" in s else {"type": "function", "function": s}) for s in schemas]


def add_call_ids(messages: list[Message]) -> None:
    """Gives ids to calls that have none, and to their results in order. Mistral's template needs nine characters."""
    unanswered: list[str] = []
    calls = 0
    for message in messages:
        if "tool_calls" in message:
            for call in message["tool_calls"]:
                calls += 1
                call.setdefault("id", f"call{calls:05}")
            unanswered = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))


def _structure(value: Any, what: str) -> Any:
    """A spreadsheet's cell holds a list as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadRow(f"{what} is not valid JSON.") from None


def _turn(entry: dict[str, Any], what: str) -> Turn:
    speaker = as_text(entry.get("role", entry.get("from")), what).strip().lower()
    require_of_row(speaker in ROLES, f"{what} has the unknown role {speaker!r}." if speaker else f"{what} has no role.")
    content = entry.get("content", entry.get("value"))
    calls = entry.get("tool_calls") or entry.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    message: Message = {"role": ROLES[speaker], "content": _content(content, what, ROLES[speaker])}
    if calls:
        calls = _structure(calls, f"{what}'s tool call")
        message["tool_calls"] = [_call(call, what) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := next(filter(None, map(entry.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, as_text(reasoning, what))  # Templates differ in the key they read.
    message |= {key: as_text(entry[key], what) for key in ("name", "tool_call_id") if entry.get(key)}
    taught = message["role"] != "assistant" or _is_taught(entry, what)
    may_be_empty = message["role"] in ("system", "tool") and content is not None
    require_of_row(message["content"].strip() or calls or may_be_empty, f"{what}: content is missing or empty.")
    return Turn(message, taught, tuple(key for key, value in entry.items() if key not in KNOWN_KEYS and value))


def _content(value: Any, what: str, role: str) -> str:
    """A string, or a list of parts as chat APIs log it. A tool's result may be any JSON."""
    if not isinstance(value, list | dict):
        return as_text(value, what)
    if all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        return "".join(as_text(part.get("text", part.get("content")), what) for part in value)
    require_of_row(role == "tool", f"{what} has a part that is not text.")
    return as_text(json.dumps(with_numbers(value), ensure_ascii=False, default=str), what)


def _call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name")):
        raise BadRow(f"{what} has a tool call with no name.")
    arguments = _structure(function.get("arguments", function.get("parameters")) or {}, f"{what}'s arguments")
    require_of_row(isinstance(arguments, dict), f"{what} has a tool call whose arguments are not a JSON object.")
    as_text(json.dumps(arguments, ensure_ascii=False, default=str), what)
    named = {"name": as_text(function["name"], what), "arguments": with_numbers(arguments)}
    return {"type": "function", "function": named} | ({"id": as_text(call["id"], what)} if call.get("id") else {})


def _is_taught(entry: dict[str, Any], what: str) -> bool:
    switches = {
        key: SWITCHES.get(str(entry[key]).lower()) for key in (*WEIGHT_KEYS, "masked") if entry.get(key) is not None
    }
    for key, switch in switches.items():
        require_of_row(switch is not None, f"{what} has a {key} that is neither 0 nor 1.")
    return not switches.pop("masked", False) and all(switches.values())
