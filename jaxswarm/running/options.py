"""The keywords of a search, declared once, and readers for those that are plain numbers."""

from __future__ import annotations

import dataclasses
import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.layout import as_numbers, is_key, is_traced
from jaxswarm.problem.losses import Loss

MOST_EVALS = 2_000_000_000
Function = TypeVar("Function", bound=Callable[..., Any])

# What other libraries call our keywords.
_ELSEWHERE = {"p0": "x0", "maxfev": "max_evals", "max_nfev": "max_evals", "n_trials": "max_evals"}


_FITS = ("least_squares", "curve_fit")
_BATCHES = ("minimize_batch", *_FITS)


def _option(default: Any, *also_in: str) -> Any:
    """A keyword of `minimize`, of batches and fits, and of the other calls named."""
    return _only(default, "minimize", *_BATCHES, *also_in)


def _only(default: Any, *calls: str) -> Any:
    return dataclasses.field(default=default, metadata={"calls": calls})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """`minimize` documents them."""

    policy: Any = _option(None, "init")
    args: Any = _option(())
    seed: Any = _option(0, "init")
    max_evals: int | None = _option(None, "init", "train")
    target: float | None = _option(None, "init", "train")
    patience: int | None = _option(None, "init", "train", "sweep")
    agreement: int | str | None = _option(None, "init", "train")
    minima: int | None = _option(None, "init")
    x0: Any = _option(None, "init", "train")
    known: Any = _option(None, "init")
    noisy: bool | str = _option("auto", "init")
    integrality: Any = _option(None, "init", "train")
    periodic: Any = _option(None, "init", "train")
    constraints: Any = _option(None, "train")
    equality_tolerance: float | None = _option(None, "init", "train", "sweep")
    features: Callable[..., Any] | None = _option(None, "train", "sweep")
    gradient: bool | str = _option("auto", "train", "sweep")
    dtype: Any = _option(None, "init", "train", "sweep")
    jit: bool = _option(True)
    workers: Any = _option(None, "sweep")
    asynchronous: bool = _option(False)
    catch: Any = _option(())
    eval_timeout: float | None = _option(None)
    max_time: float | None = _option(None)
    vectorized: bool = _option(False)
    callback: Callable[..., Any] | None = _option(None)
    progress: bool = _option(False)
    history: bool | int = _option(False, "init")
    record: bool = _option(False, "init")
    checkpoint: Any = _option(None)
    resume: bool = _option(False)
    in_axes: Any = _only(None, *_BATCHES)
    bounds_axes: Any = _only(None, "train", *_BATCHES)
    x0_axes: Any = _only("auto", "train", *_BATCHES)
    runs: int | None = _only(None, *_BATCHES)
    devices: Any = _only(None, *_BATCHES)
    # What a fit adds: how its residuals count, the evaluations that its errors need afterwards,
    # and the rows that it cannot search.
    loss: Loss | None = _only(None)
    reserved_evals: int = _only(0)
    skipped: Any = _only(None)
    crosschecks: bool = _only(True)  # Off for the generated family.

    @classmethod
    def names(cls, call: str) -> list[str]:
        """The keywords that a call takes."""
        return [f.name for f in dataclasses.fields(cls) if call in f.metadata["calls"]]

    @classmethod
    def of(cls, call: str, keywords: Mapping[str, Any], own: Iterable[str] = ()) -> Options:
        """Refuses by name what the call cannot honour. Its `own` keywords are left out."""
        names = cls.names(call)
        for name in sorted(keywords.keys() - {*names, *own}):
            fault = f"got an unexpected keyword argument {name!r}"
            fault = f"cannot honour {name}" if name in cls.names("minimize_batch") else fault
            fault += f", which is {_ELSEWHERE[name]} here" if name in _ELSEWHERE else ""
            raise TypeError(f"{call} {fault}; it takes {', '.join([*names, *own])}")
        return cls(**{name: keywords[name] for name in names if name in keywords})

    @property
    def is_batch(self) -> bool:
        mapped = self.in_axes, self.bounds_axes, self.runs, self.mapped_x0_axes
        return any(each is not None for each in mapped) or isinstance(self.policy, list | tuple)

    @property
    def mapped_x0_axes(self) -> Any:
        return None if isinstance(self.x0_axes, str) and self.x0_axes == "auto" else self.x0_axes

    @property
    def caught(self) -> tuple[Any, ...]:
        return tuple(self.catch) if isinstance(self.catch, list | tuple) else (self.catch,)

    def check_modes(self) -> None:
        for name in ("callback", "features"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a function")
        if self.gradient != "auto" and not isinstance(self.gradient, bool):
            raise ValueError(f"gradient must be 'auto', True or False, not {self.gradient!r}")
        if self.noisy != "auto" and not isinstance(self.noisy, bool):
            raise ValueError(f"noisy must be 'auto', True or False, not {self.noisy!r}")
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in self.caught):
            raise TypeError(
                f"catch must be kinds of Exception, as in (RuntimeError,), not {self.catch!r}"
            )
        for name in ("eval_timeout", "max_time"):
            seconds = getattr(self, name)
            if seconds is not None and not (
                isinstance(seconds, numbers.Real) and 0 < float(seconds) < np.inf
            ):
                raise ValueError(f"{name} must be a positive number of seconds, not {seconds!r}")
        for name in ("catch", "eval_timeout", "asynchronous") if self.jit else ():
            if getattr(self, name):
                raise ValueError(f"{name} is for calls from Python; pass jit=False too")
        parallel = self.workers not in (None, 1)
        for wrong, complaint in (
            (self.jit and parallel, "workers call fun from Python; pass jit=False too"),
            (self.jit and self.vectorized, "vectorized needs jit=False; JAX vectorises itself"),
            (parallel and self.vectorized, "pass workers or vectorized=True, not both"),
            (not self.jit and self.gradient is True, "gradient=True needs JAX; drop jit=False"),
            (
                self.vectorized and (self.asynchronous or self.eval_timeout),
                "vectorized=True calls fun here, so it takes no asynchronous or eval_timeout",
            ),
            (self.resume and self.checkpoint is None, "resume=True needs a checkpoint path"),
        ):
            if wrong:
                raise ValueError(complaint)

    def refuse_python(self) -> None:
        """For a call inside one of the user's JAX transformations."""
        given = [
            name
            for name in ("callback", "progress", "checkpoint", "max_time")
            if getattr(self, name)
        ]
        for name in given if self.jit else ["jit=False"]:
            raise ValueError(f"{name} needs Python, so it cannot run inside jax.jit or vmap")


def shows_options(function: Function) -> Function:
    """Spells out a function's `**options` in the signature that `help` and editors show."""
    signature, declared = inspect.signature(function), inspect.signature(Options).parameters
    *own, _ = signature.parameters.values()
    options = [declared[name] for name in Options.names(function.__name__)]
    function.__signature__ = signature.replace(parameters=[*own, *options])  # type: ignore[attr-defined]
    return function


def read_count(value: Any, name: str, default: int, most: int = MOST_EVALS) -> Any:
    """A positive int32. Whole floats such as 1e5 are welcome."""
    if value is None:
        return np.int32(default)
    if is_traced(value):
        if np.shape(value):
            raise ValueError(f"{name} must be one number, not shape {np.shape(value)}")
        return jnp.asarray(value, jnp.int32)
    number = as_numbers(value, name)
    if isinstance(value, bool) or number.ndim or not 1 <= number <= most or number % 1:
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
    return np.int32(number)


def read_seed(seed: Any) -> tuple[Any, Any]:
    """The two 32-bit words of a seed, and whether it is valid."""
    if is_key(seed):
        seed = jax.random.key_data(seed)
    if getattr(seed, "shape", None) == (2,) and seed.dtype == np.uint32:
        return (seed if is_traced(seed) else np.asarray(seed)), np.True_
    whole = getattr(seed, "shape", None) == () and seed.dtype.kind in "iu"
    if whole and is_traced(seed):
        high = seed >> 32 if seed.dtype.itemsize == 8 else jnp.zeros_like(seed)
        return jnp.stack([high, seed]).astype(np.uint32), seed >= 0
    if not (whole or isinstance(seed, numbers.Integral)):
        raise TypeError(f"seed must be one integer or one default JAX key, not {seed!r}")
    if not 0 <= int(seed) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, not {seed}")
    return np.array(divmod(int(seed), 2**32), np.uint32), np.True_
