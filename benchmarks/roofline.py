"""Reads a compiled GPU program's text: a roofline estimate of its time, and the bytes that it gathers.

The estimate is a model, not a measurement. Each kernel takes the longer of its FLOP at the card's rate and its operands
and results at the card's bandwidth, plus a launch. Collectives take no time in it.
"""

import math
import re
from collections import Counter
from typing import NamedTuple

LAUNCH_SECONDS = 2e-6
NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "partition-id")
COLLECTIVES = ("all-", "reduce-scatter", "collective-", "async-")


class Rates(NamedTuple):
    bfloat16_flops: float
    float32_flops: float
    bytes_per_second: float


class Instruction(NamedTuple):
    shape: str
    operation: str
    operands: list[str]
    attributes: str

    def called(self, attribute):
        return re.search(attribute + r"=%([\w.-]+)", self.attributes)[1]


def arrays(shape):
    """The bits of an element and the dimensions, for each array of a shape."""
    found = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return [(int(bits or 8), [int(size) for size in sizes.split(",") if size]) for bits, sizes in found]


def size_in_bytes(shape):
    return sum(bits * math.prod(sizes) // 8 for bits, sizes in arrays(shape))


class Program:
    def __init__(self, text):
        self.computations, self.entry = {}, re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]
        for name, body in re.findall(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL):
            lines = re.findall(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z-]+)\((.*?)\)(.*)$", body, re.MULTILINE)
            self.computations[name] = {
                result: Instruction(shape, operation, re.findall(r"%([\w.-]+)", operands), attributes)
                for result, shape, operation, operands, attributes in lines
            }

    def executed(self, name=None, times=1):
        """Each instruction, its computation, and how often it runs.

        A loop of unknown length runs once, and a switch takes its last branch, which for the loss is the largest.
        """
        computation = self.computations[name or self.entry]
        for instruction in computation.values():
            if instruction.operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
                yield from self.executed(instruction.called("body"), times * (int(trips[1]) if trips else 1))
            elif instruction.operation == "conditional":
                yield from self.executed(re.search(r"%([\w.-]+)\}", instruction.attributes)[1], times)
            elif instruction.operation == "call":
                yield from self.executed(instruction.called("to_apply"), times)
            else:
                yield instruction, computation, times

    def product_seconds(self, instruction, computation, rates):
        if instruction.operation == "fusion":
            inner = self.computations[instruction.called("calls")]
            return sum(self.product_seconds(part, inner, rates) for part in inner.values())
        contracted = re.search(r'lhs_contracting_dim\w*"?[=:][{\[]([\d,"]+)', instruction.attributes)
        if not contracted:
            return 0
        bits, left = arrays(computation[instruction.operands[0]].shape)[0]
        depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", contracted[1]))
        flop = 2 * depth * math.prod(arrays(instruction.shape)[0][1])
        return flop / (rates.float32_flops if bits == 32 else rates.bfloat16_flops)

    def kernels(self, rates):
        """Each kernel's instruction, whether arithmetic or memory bounds it, and its seconds over all its runs."""
        for instruction, computation, times in self.executed():
            if instruction.operation in NO_KERNEL or instruction.operation.startswith(COLLECTIVES):
                continue
            shapes = [instruction.shape, *(computation[operand].shape for operand in instruction.operands)]
            moving = sum(map(size_in_bytes, shapes)) / rates.bytes_per_second
            computing = self.product_seconds(instruction, computation, rates)
            bound = "arithmetic" if computing > moving else "memory"
            yield instruction, bound, times * (max(computing, moving) + LAUNCH_SECONDS)

    def seconds(self, rates):
        totals = Counter()
        for _, bound, seconds in self.kernels(rates):
            totals[bound] += seconds
        return totals

    def gathered_bytes(self, name=None):
        """What one device holds after its all-gathers."""
        total = 0
        for instruction, _, times in self.executed(name):
            if instruction.operation in ("all-gather", "all-gather-done"):
                total += times * size_in_bytes(instruction.shape)
            elif instruction.operation == "async-start":
                total += times * self.gathered_bytes(instruction.called("calls"))
        return total
