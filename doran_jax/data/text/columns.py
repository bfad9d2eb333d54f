"""Which shape a table's rows have, and which of its columns plays which part."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from doran_jax.data.tables import column_name


class Shape(NamedTuple):
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


SHAPES = {
    "pair": Shape(("chosen", "rejected"), ("prompt", "messages", "input", "system", "history", "tools")),
    "messages": Shape(("messages",), ("system", "tools", "desirable")),
    "instruction": Shape(("instruction", "output"), ("input", "answer", "system", "history", "tools")),
    "prompt": Shape(("prompt", "completion"), ("input", "system", "history", "tools", "desirable")),
    "label": Shape(("text", "label"), ("input", "system")),
    "text": Shape(("text",)),
}
"""In order of preference, where a table fits several."""
ALIASES = {
    "messages": ("conversations", "conversation"),
    "input": ("context",),
    "output": ("response",),
    "completion": ("response",),
    "system": ("system_prompt",),
    "tools": ("functions",),
    "label": ("category", "class", "intent", "sentiment"),
    "desirable": ("label",),
}
HINT = (
    "Rows need instruction and output, prompt and completion, messages, text and label, text, or chosen and "
    "rejected; --data.columns maps other names, as in prompt=Question completion=Answer."
)


class Columns:
    def __init__(self, mapping: Mapping[str, str]) -> None:
        """`mapping` takes our names to the file's. An empty name leaves a part out."""
        self.mapping = {ours: column_name(theirs) for ours, theirs in mapping.items()}

    def find(self, part: str, present: Collection[str]) -> str | None:
        """The column that plays a part. One that the user mapped plays no other."""
        if part in self.mapping:
            return self.mapping[part] if self.mapping[part] in present else None
        names = (part, *ALIASES.get(part, ()))
        return next((name for name in names if name in present and name not in self.mapping.values()), None)

    def shape(self, present: Collection[str]) -> str | None:
        """Columns that the user mapped outrank ones that merely have our names."""
        fitting = [name for name, shape in SHAPES.items() if all(self.find(part, present) for part in shape.needed)]
        if "pair" in fitting and not any(self.mapping.get(part) for part in ("completion", "output", "label", "text")):
            return "pair"
        return max(fitting, key=lambda name: len(self.mapping.keys() & SHAPES[name].needed), default=None)

    def parts(self, shape: str, present: Collection[str]) -> dict[str, str]:
        """The column of each of a shape's parts that is present."""
        found = {part: self.find(part, present) for part in (*SHAPES[shape].needed, *SHAPES[shape].optional)}
        return {part: column for part, column in found.items() if column}

    def unmatched(self, present: Collection[str]) -> dict[str, str]:
        return {ours: theirs for ours, theirs in self.mapping.items() if theirs and theirs not in present}

    def for_other_table(self, present: Collection[str]) -> "Columns":
        """Data other than that which the mapping was made for may have our own names for the parts that it needs."""
        needed = {part for shape in SHAPES.values() for part in shape.needed}
        absent = needed.intersection(self.unmatched(present))
        return Columns({ours: theirs for ours, theirs in self.mapping.items() if ours not in absent})
