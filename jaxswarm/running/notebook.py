"""What a Python search remembers outside its compiled state: outputs, errors, and noise."""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from jaxswarm.core.evaluation import Evaluation, Sizes
from jaxswarm.problem.python import Journal, PythonObjective
from jaxswarm.running.records import Notes
from jaxswarm.running.state import Run, Setup

_MOST_REMEMBERED, _MOST_NUMBERS = 100_000, 2**21
_KEY_BYTES = 16
_CHECKS_AT = (0.0, 0.5)
# Two values of one point differ by rounding alone up to the lesser of these shares of their size
# and of the first values' range, and at least up to the third share of either.
_OF_SIZE, _OF_RANGE, _LEAST_SHARE = 1e-6, 1e-4, 1e-12


def key_of(point: np.ndarray) -> bytes:
    return hashlib.blake2b((point + 0.0).tobytes(), digest_size=_KEY_BYTES).digest()


@dataclasses.dataclass
class Notebook:
    """Points are known by a hash.

    Attributes:
        outputs: By point, what each function gave there. None if a repeat must be called again.
        checks: The shares of the budget after which a point is still to be repeated, for noise.
        span: The range of the first values.
        forms: The forms that the constraints have come in.
        extras: By point, those that the result may yet need.
        notes: With `record`, the error and the extra of each evaluation.
        failure: The words of the first call that failed in this process.
    """

    outputs: dict[bytes, dict[str, Any]] | None = None
    checks: tuple[float, ...] = ()
    span: float = 0.0
    forms: Journal = dataclasses.field(default_factory=dict)
    extras: dict[bytes, Any] = dataclasses.field(default_factory=dict)
    notes: list[tuple[Any, ...]] | None = None
    failure: str = ""

    @classmethod
    def new(cls, setup: Setup, noisy: Any) -> Notebook:
        is_noisy = "noise" in setup.shows
        checks = noisy == "auto" and not is_noisy and setup.policy.makes_use_of("noise")
        notebook = cls(None if is_noisy else {}, _CHECKS_AT if checks else ())
        if setup.record_size:
            notebook.notes = [("", None)] * setup.n_known
        if notebook.outputs is not None and setup.known is not None:
            for point, value in zip(setup.known.points.T, setup.known.score.value, strict=True):
                notebook.outputs[key_of(point)] = {"fun": float(value), "known": 1.0}
        return notebook

    def following(self, earlier: Notes, run: Run) -> Notebook:
        """For a batch's search that goes on from where it once finished."""
        extras = (
            {}
            if earlier.extra is None
            else {key_of(np.asarray(run.tally.best_x)[:, 0]): earlier.extra}
        )
        return dataclasses.replace(
            self, extras=extras, notes=None if self.notes is None else list(earlier.each)
        )

    def evaluate(
        self,
        objective: PythonObjective,
        points: np.ndarray,
        args: Any,
        journal: Journal,
        sizes: Sizes,
        keys: Any,
    ) -> Evaluation:
        """As the objective does, but with `free` marking the points that cost no call of `fun`."""
        journal.update(self.forms)
        if self.outputs is None:
            evaluation = objective.evaluate(points, args, journal, sizes, keys)
            return evaluation.replace(
                free=np.zeros(len(points)) if evaluation.barred is None else evaluation.barred
            )
        firsts: dict[bytes, int] = {}
        names = list(map(key_of, points))
        origins = [firsts.setdefault(name, i) for i, name in enumerate(names)]
        free = np.not_equal(origins, np.arange(len(points)))
        for name, i in firsts.items():
            earlier = self.outputs.get(name)
            # A known value will not do where a call shows more than that.
            if earlier and not (
                "known" in earlier
                and (
                    objective.functions.loss
                    or len(self.forms)
                    > sum(c.function is not None for c in objective.functions.constraints)
                )
            ):
                free[i] = True
                for kind, output in earlier.items():
                    journal.setdefault(kind, {})[i] = output
        if len(firsts) == len(points):
            evaluation = objective.evaluate(points, args, journal, sizes, keys)
        else:
            evaluation = _without_twins(objective, points, args, journal, sizes, keys, origins)
        return evaluation.replace(
            free=free if evaluation.barred is None else free | (evaluation.barred > 0)
        )

    def enter(self, points: np.ndarray, evaluation: Evaluation, journal: Journal) -> None:
        """Keeps what a finished step has shown."""
        self.forms = {name: form for name, form in journal.items() if name.startswith("form")}
        errors, extras = journal.get("error", {}), journal.get("extra", {})
        self.failure = self.failure or next(iter(errors.values()), "")
        kinds = [(k, v) for k, v in journal.items() if k not in ("error", "extra", *self.forms)]
        for i in np.flatnonzero(evaluation.free == 0).tolist():
            name = key_of(points[i])
            if self.outputs is not None:
                self.outputs[name] = {kind: done[i] for kind, done in kinds if i in done}
            if self.notes is not None:
                self.notes.append((errors.get(i, ""), extras.get(i)))
            if i in extras:
                self.extras[name] = extras[i]
        if self.outputs is not None:
            width = 1 + sum(evaluation.sizes[:-1])
            if len(self.outputs) > (most := min(_MOST_REMEMBERED, _MOST_NUMBERS // width)):
                self.outputs = dict(list(self.outputs.items())[most // 10 :])
        if self.checks and not self.span and np.isfinite(evaluation.value).any():
            self.span = float(np.ptp(evaluation.value[np.isfinite(evaluation.value)]))

    def keep_extras_of(self, *points: np.ndarray) -> None:
        self.extras = {key: self.extras[key] for key in map(key_of, points) if key in self.extras}

    def is_check_due(self, setup: Setup, nfev: int) -> bool:
        starts, budget = 0 if setup.x0 is None else setup.x0.shape[1], int(setup.max_evals)
        return bool(self.checks) and max(self.checks[0] * budget, starts, 1) <= nfev < budget - 1

    def checked(self, value: float, evaluation: Evaluation, journal: Journal) -> bool:
        """Whether a repeat of a point shows noise. From then on no output is reused."""
        again = evaluation.value[0]
        if self.notes is not None:
            self.notes.append(
                tuple(
                    journal.get(kind, {}).get(0, blank)
                    for kind, blank in (("error", ""), ("extra", None))
                )
            )
        rounding = min(_OF_SIZE * abs(value), _OF_RANGE * self.span if self.span else np.inf)
        rounding = max(rounding, _LEAST_SHARE * max(abs(value), self.span))
        noisy = bool(np.isfinite(again) and abs(again - value) > rounding)
        self.checks, self.outputs = ((), None) if noisy else (self.checks[1:], self.outputs)
        return noisy

    def saved(self) -> dict[str, Any]:
        """As plain data, with the outputs of each kind in one array."""
        fields = {
            "checks": self.checks,
            "span": self.span,
            "forms": self.forms,
            "notes": self.notes,
        }
        fields["extras"] = {key.hex(): extra for key, extra in self.extras.items()}
        if self.outputs is None:
            return fields
        tables: dict[Any, list[Any]] = {}
        for place, outputs in enumerate(self.outputs.values()):
            for kind, output in outputs.items():
                tables.setdefault((kind, getattr(output, "shape", ())), []).append((place, output))
        packed = [
            (kind, *map(np.array, zip(*rows, strict=True))) for (kind, _), rows in tables.items()
        ]
        return fields | {"outputs": (np.frombuffer(b"".join(self.outputs), np.uint8), packed)}

    @classmethod
    def read(cls, saved: dict[str, Any] | None) -> Notebook:
        """A checkpoint from before there were notebooks goes on without one."""
        if saved is None:
            return cls()
        extras = {bytes.fromhex(key): extra for key, extra in saved["extras"].items()}
        fields: dict[str, Any] = saved | {"extras": extras, "outputs": None}
        notebook = cls(**fields)
        if "outputs" in saved:
            keys, packed = saved["outputs"]
            notebook.outputs = {key.tobytes(): {} for key in keys.reshape(-1, _KEY_BYTES)}
            entries = list(notebook.outputs.values())
            for kind, places, outputs in packed:
                for place, output in zip(places, outputs, strict=True):
                    entries[place][kind] = output
        return notebook


def _without_twins(
    objective: PythonObjective,
    points: np.ndarray,
    args: Any,
    journal: Journal,
    sizes: Sizes,
    keys: Any,
    origins: list[int],
) -> Evaluation:
    """A point that comes twice in a step is called once. The second looks failed meanwhile."""
    for kind in objective.kinds:
        journal.setdefault(kind, {}).update(
            {i: np.nan for i, first in enumerate(origins) if first != i}
        )
    evaluation = objective.evaluate(points, args, journal, sizes, keys)
    return jax.tree.map(lambda leaf: leaf[..., origins], evaluation)
