"""The moves, and the thread of work that each carries on.

A thread keeps its state while others have their turn. Saved policies number their outputs in
this order.
"""

from __future__ import annotations

THREADS = ("flock", "cloud", "local cloud", "probes", "descent")
FLOCK, CLOUD, LOCAL_CLOUD, PROBES, DESCENT = range(len(THREADS))

THREAD_OF = {
    "global": FLOCK,
    "ring": FLOCK,
    "dynamic": FLOCK,
    "differential": FLOCK,
    "small cloud": CLOUD,
    "medium cloud": CLOUD,
    "large cloud": CLOUD,
    "small local cloud": LOCAL_CLOUD,
    "medium local cloud": LOCAL_CLOUD,
    "probes": PROBES,
    "descent": DESCENT,
    "multistart": DESCENT,
}
MOVES = tuple(THREAD_OF)
# PSO adds nothing measurable to the rest, and would add to the time that they take to compile.
DEFAULT_MOVES = MOVES[3:]
# The most steps of the swarm that make one generation of a cloud.
BATCHES_OF = {"medium cloud": 3, "large cloud": 8, "medium local cloud": 3}
