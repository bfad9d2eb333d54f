"""Time to equal error, beside jaxKAN and pykan: python -m benchmarks.kan

Each side runs in a process of its own, in float64, on as many points. Its clock starts after the imports and covers
compilation, but not the measuring of errors.
"""

import math
from dataclasses import dataclass

import tyro

from benchmarks.measure import run

SIDES = {
    "heat": ("kan", "mlp", "jaxkan-lbfgs", "jaxkan-adam"),
    "function": ("kan", "mlp", "pykan-5", "pykan-20", "pykan-200"),
}
LEVELS = (1e-2, 1e-3, 1e-4, 1e-5)


@dataclass(frozen=True)
class Options:
    """Needs `pip install -e '.[test,kan-peers]'`."""

    problems: tuple[str, ...] = tuple(SIDES)
    seconds: float = 60
    """The most that a peer is given."""
    seed: int = 0


def time_to(trace, level):
    return next((seconds for seconds, error in trace if error <= level), math.inf)


def main(options):
    for problem in options.problems:
        sides = SIDES[problem]
        print(f"{problem:<16}" + "".join(f"{f'to {level:.0e}':>10}" for level in LEVELS) + "   best error")
        traces = {}
        for side in sides:
            trace = traces[side] = run("benchmarks.kan_sides", side, problem, options.seconds, options.seed).json
            seconds, best = min(trace, key=lambda point: point[1])
            times = "".join(f"{time_to(trace, level):>10.2f}" for level in LEVELS)
            print(f"  {side:<14}{times}   {best:.1e} at {seconds:.1f} s", flush=True)
        peers = [traces[side] for side in sides[2:]]
        common = max(min(e for _, e in traces["kan"]), min(e for trace in peers for _, e in trace))
        for level in [*(level for level in LEVELS if level > common), common]:
            theirs, ours = min(time_to(trace, level) for trace in peers), time_to(traces["kan"], level)
            print(f"  to {level:.1e}: {ours:.2f} s against the peer's best {theirs:.1f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    main(tyro.cli(Options))
