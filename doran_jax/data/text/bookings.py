"""The quickstart's task, generated on the spot: turn a restaurant booking into JSON."""

import itertools
import json
import random

from doran_jax.data.text.records import Record

SIZES = {"train": 2000, "test": 100}
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
NUMBERS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 7: "seven", 8: "eight"}
CITIES = ("Paris", "Rome", "Tokyo", "Berlin", "Madrid", "London", "Vienna", "Dublin", "Sydney", "Boston", "Cairo")
# No fact comes first: with no BOS, a model uses the first token as an attention sink and can hardly read it.
WORDINGS = (
    "A table for {people} in {city} on {day} at {hour} pm, please.",
    "We are in {city} on {day}. Can you seat {people} at {hour} pm?",
    "Book {hour} pm on {day} for {people} people, somewhere in {city}.",
    "Dinner on {day} in {city}: {people} guests, arriving at {hour} pm.",
    "Is there room for {people} of us at {hour} pm this {day} in {city}?",
)


def bookings(split: str) -> list[Record]:
    """The two splits have no booking in common."""
    draw = random.Random(0)
    every = sorted(itertools.product(CITIES, DAYS, range(5, 10), NUMBERS), key=lambda _: draw.random())
    chosen = every[: SIZES["test"]] if split == "test" else every[-SIZES["train"] :]
    records = []
    for number, (city, day, hour, people) in enumerate(chosen, start=1):
        wording = WORDINGS[int(draw.random() * len(WORDINGS))]
        request = wording.format(city=city, day=day, hour=hour, people=NUMBERS[people])
        booking = json.dumps({"city": city, "day": day[:3], "time": f"{hour}pm", "people": people})
        records.append(Record(f"builtin:bookings {split} row {number}", "prompt", booking, f"{request}\n"))
    return records
