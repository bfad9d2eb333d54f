"""Which of a source's splits is used for what. Text, image folders, the hub and TFDS all follow this one rule."""

from collections.abc import Collection

VALIDATION_NAMES = ("validation", "val", "valid", "dev")
TEST_NAMES = ("test", "testing", "eval", "evaluation")
NAMES = {
    "train": ("train800val200", "train", "training"),
    "validation": VALIDATION_NAMES,
    "test": (*TEST_NAMES, *VALIDATION_NAMES),
    "train800": ("train800",),
    "val200": ("val200",),
}
"""What a split may be called to play each role, in order of preference. The names with numbers are VTAB's."""
EVERY_NAME = tuple(dict.fromkeys(name for names in NAMES.values() for name in names))


def find_split(role: str, present: Collection[str]) -> str | None:
    return next((name for name in NAMES.get(role, [role]) if name in present), None)


def tuning_roles(present: Collection[str], spare_test: bool) -> tuple[str, str] | None:
    """What to train on and validate on, if the source has a split for that.

    With `spare_test`, a validation split that stands in for a missing test split does not count.
    """
    if "train800" in present and "val200" in present:
        return "train800", "val200"
    validation = find_split("validation", present)
    is_spared = spare_test and validation == find_split("test", present)
    return ("train", "validation") if validation and not is_spared else None
