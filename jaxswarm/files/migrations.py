"""Brings an older file to the current format. Only data changes; no old code is kept."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

_MOVES = (
    "global", "ring", "dynamic", "differential", "small cloud", "medium cloud", "large cloud",
    "small local cloud", "medium local cloud", "probes", "descent", "multistart",
)  # fmt: skip
_REPORTS = "flock", "cloud", "local cloud", "probes", "descent"
# Format 1 kept a Portfolio's weights by position. "@" stands for each move and "#" each report.
_INPUTS = (
    "gain: @", "spread: #", "behind: #", "fell short: #", "pace", "size: #", "gain over pace: @",
    "behind over spread: #", "spread over pace: #", "fell short over fallen: #", "fallen", "spent",
    "left", "budget", "since improved", "left per variable", "spent: @", "barren: @", "age: #",
    "lasted: #", "restarts: #", "first own: #", "second own: #", "third own: #", "last move: @",
    "dimension", "has gradient", "has constraints", "has equalities", "has integers", "float32",
    "infeasible", "opening", "endgame", "progress",
)  # fmt: skip
_CONSTANTS = {
    "lean": 3.5, "further_lean": 2.5, "sharpness": 3.0, "turn_of_spent": 3, "turn_of_budget": 24,
}  # fmt: skip
_RENAMED = (
    ("^memory/record/vitals$", "memory/record/reports"),
    ("^memory/threads/", "memory/moves/"),
    ("/flock/members/", "/flock/"),
    ("/(cloud|parked)/step$", r"/\1/sigma"),
    ("/(cloud|parked)/shape$", r"/\1/matrix"),
    ("/(cloud|parked)/batches$", r"/\1/swarms"),
    ("/(cloud|parked)/batch$", r"/\1/sampled"),
    ("/cloud/", "/clouds/current/"),
    ("/moves/(parked/|local$)", r"/moves/clouds/\1"),
    ("/descent/(direction|length|last_step|failures)$", r"/descent/line/\1"),
    ("/descent/estimate/", "/descent/inverse_hessian/"),
    ("/moves/descended_to$", "/moves/descent/descended_to"),
)
# Format 1 had a memory for every move. These are kept only if one of their moves is in use.
_USERS = {
    "memory/observation": (),
    "memory/moves/flock/position": _MOVES[:3],
    "memory/moves/flock/velocity": _MOVES[:3],
    "memory/moves/flock/links": ("dynamic",),
    "memory/moves/clouds/": _MOVES[4:9],
    "memory/moves/probes/": ("probes",),
    "memory/moves/descent/": _MOVES[10:],
}
_EQUALITY_TOLERANCE, _ROUNDINGS = 1e-4, 4


def upgrade_fields(cls: type, fields: dict[str, Any], version: int) -> dict[str, Any]:
    """The fields of a saved object, with what its format left to the code."""
    if version > 2 or not _is_portfolio(cls):
        return fields
    # That schedule overruled the network, which nothing does now.
    fields = {name: value for name, value in fields.items() if name != "integer_schedule"}
    fields |= {"opening_swarms": 4, "hidden": (64, 64)}
    if version == 2:
        return fields
    subjects = {"@": _MOVES, "#": _REPORTS}
    inputs = [name[:-1] + each for name in _INPUTS for each in subjects.get(name[-1], name[-1:])]
    return fields | _CONSTANTS | {"inputs": tuple(inputs), "outputs": _MOVES}


def upgrade_contents(kind: str, contents: Any, version: int) -> Any:
    if version <= 2 and kind == "training checkpoint":
        contents["identity"]["ppo"]["thrift"] = 0.0
    return _from_format_1(kind, contents) if version == 1 else contents


def _from_format_1(kind: str, contents: Any) -> Any:
    if kind in ("search checkpoint", "batch checkpoint"):
        contents = _checkpoint(contents)
    if kind == "search checkpoint":
        contents["run"] = _run(contents["run"], contents["identity"]["policy"])
    if kind == "batch checkpoint":
        outcomes = contents["outcomes"]
        outcomes["1/varied"] = outcomes["1/nfev"] > 0
    if kind == "ask/tell state":
        setup, search = contents["setup"], contents["search"]
        shown = {"constraints": setup.pop("constrained"), "integers": "integral" in contents["box"]}
        setup["shows"] = [name for name, present in shown.items() if present]
        run = {name[2:]: search.pop(name) for name in list(search) if name.startswith("0/")}
        search |= {f"0/{name}": leaf for name, leaf in _run(run, setup["policy"]).items()}
    return contents


def _is_portfolio(cls: type) -> bool:
    return any(c.__name__ == "Portfolio" and "jaxswarm" in c.__module__ for c in cls.__mro__)


def _checkpoint(contents: dict[str, Any]) -> dict[str, Any]:
    identity = contents["identity"]
    identity["precision"] = precision = identity.pop("precision (jit or x64)")
    del identity["args"]  # Another hash made it. The best point is evaluated again instead.
    limits = [lower[lower == upper] for lower, upper, _ in identity["constraints"]]
    rounding = _ROUNDINGS * np.finfo(precision).eps * abs(np.concatenate([[], *limits]))
    # A single pair of limits may stand for several equalities, whose number is not in the file.
    tolerance = np.maximum(_EQUALITY_TOLERANCE, rounding).astype(precision)[:, None]
    return contents | {"tolerance": tolerance if len(tolerance) else None}


def _run(leaves: dict[str, np.ndarray], policy: Any) -> dict[str, np.ndarray]:
    leaves = leaves | {"tally/varied": np.asarray(leaves["tally/nfev"] > 0)}
    if not _is_portfolio(type(policy)):
        return leaves
    renamed = {"memory/due": np.zeros((), np.int32)}
    for name, leaf in leaves.items():
        for old, new in _RENAMED:
            name = re.sub(old, new, name)
        if name.endswith("/draws"):  # The second half of each swarm mirrors the first.
            swarms = leaf.reshape(len(leaf), -1, policy.n_particles)
            leaf = swarms[..., : -(-policy.n_particles // 2)].reshape(len(leaf), -1)
        users = next((moves for start, moves in _USERS.items() if name.startswith(start)), _MOVES)
        if set(users) & set(policy.moves):
            renamed[name] = leaf
    return renamed
