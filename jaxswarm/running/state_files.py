"""Saves an ask/tell search, as between `ask` and `tell`."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.core.evaluation import Evaluation
from jaxswarm.core.score import Score
from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.files.storage import PathLike, load_tree, save_tree
from jaxswarm.problem import precision
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.layout import Layout
from jaxswarm.problem.variables import Codec
from jaxswarm.running.asktell import first_state
from jaxswarm.running.checkpoints import is_all_ours
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.state import Known, Ledger, Setup, State, read_sizes, saved_sizes
from jaxswarm.running.steppers import proposed

_KIND = "ask/tell state"
_ARRAYS = ("seed", "x0", "max_evals", "target", "patience", "valid", "history_stride", "tolerance",
 "agreement", "logarithmic", "confirming_evals")  # fmt: skip
_SETTINGS = ("policy", "history_size", "n_minima", "is_open", "record_size")


def save_state(state: State, path: PathLike) -> None:
    """Writes the whole search to a safetensors file, replacing it atomically."""
    if not isinstance(state, State):
        raise TypeError(f"state must come from init, ask or tell, not be a {type(state).__name__}")
    if np.ndim(state.asked):
        raise ValueError("state holds a batch of searches; save them one at a time")
    setup = state.setup
    point = setup.layout.blank
    contents = {
        "setup": {name: getattr(setup, name) for name in _SETTINGS + _ARRAYS}
        | {"shows": sorted(setup.shows), "sizes": saved_sizes(setup.sizes)},
        "box": named_leaves(setup.box),
        "narrow_box": named_leaves(state.narrow_box),
        "point": point if _is_plain(point) else None,
        "search": named_leaves((state.run, state.pending, state.asked)),
        "known": setup.known
        and (setup.known.points, setup.known.score.value, setup.known.score.violation),
        "codec": state.codec and state.codec.saved(),
        "ledger": state.ledger
        and vars(state.ledger) | {"held": state.ledger.held and named_leaves(state.ledger.held)},
    }
    if not _is_plain(contents["codec"]):
        contents["codec"] = False  # Its labels must be given again.
    save_tree(path, _KIND, contents)


def load_state(path: PathLike, bounds: Any = None) -> State:
    """Reads a saved search. `bounds` is needed only if it holds classes of your own."""
    saved = load_tree(path, _KIND)
    box = Box(**saved["box"])
    if bounds is not None:
        limits = read_bounds(bounds)
        layout, codec = limits.layout, limits.codec
        if layout.dimension != box.dimension:
            raise ValueError(f"bounds has {layout.dimension} variables; {path} has {box.dimension}")
    elif saved["point"] is None or saved.get("codec") is False:
        raise ValueError(f"{path} cannot name the classes in its bounds; pass bounds= again")
    else:
        layout = Layout.of(saved["point"])
        codec = saved.get("codec") and Codec.read(layout, **saved["codec"])
    shows = frozenset(saved["setup"].pop("shows"))
    sizes = read_sizes(saved["setup"].pop("sizes", None))
    setup = Setup(**saved["setup"], box=box, layout=layout, shows=shows, sizes=sizes)
    if known := saved.get("known"):
        setup = setup.replace(known=Known(known[0], Score(*known[1:])))
    with precision.computing_in(box.dtype, precision.host_device(), before=False, after=False):
        new = first_state(setup)
        run, pending, asked = restore_leaves(
            (new.run, new.pending, new.asked),
            saved["search"],
            path,
            fills=is_all_ours(setup.policy),
        )
        if not any(name.startswith("1/tags") for name in saved["search"]):  # Format 1 had none.
            tags = run_compiled(proposed, setup, run).tags
            pending = pending.replace(tags=precision.to_numpy(tags))
    narrow_box = Box(**saved["narrow_box"]) if saved["narrow_box"] else None
    if ledger := saved.get("ledger"):
        held = ledger["held"] and Evaluation(**ledger["held"], outline=sizes.outline)
        ledger = Ledger(**ledger | {"held": held})
    return State(setup, run, pending, asked, narrow_box, ledger, codec)


def _is_plain(node: Any) -> bool:
    if type(node) in (dict, list, tuple):
        return all(map(_is_plain, node.values() if isinstance(node, dict) else node))
    return node is None or isinstance(node, np.ndarray | np.generic | str | int | float)
