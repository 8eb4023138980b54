"""The XML files that configure PSO and AIO in Mofrad and Chang (2018)."""

from __future__ import annotations

import dataclasses
import difflib
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import defusedxml.ElementTree

from jaxswarm.core.policy import MAX_PARTICLES, Policy
from jaxswarm.files.storage import PathLike
from jaxswarm.policies import AIO, PSO
from jaxswarm.policies.aio import GeneticAlgorithm, Method, ParticleSwarm
from jaxswarm.policies.aio.policy import MAX_POPULATIONS
from jaxswarm.running.options import MOST_EVALS

MAX_BYTES = 1_000_000
MAX_DIMENSION = 10_000
MAX_COORDINATES = 10_000_000
OPTIMIZERS = ("aio", "pso")


class _Tag(NamedTuple):
    """The setting that a tag gives, and its range. Integer limits ask for a whole number."""

    setting: str
    least: float = 0.0
    most: float = 1.0


_SIZES = {
    "dimension": _Tag("dimension", 1, MAX_DIMENSION),
    "population": _Tag("n_particles", 2, MAX_PARTICLES),
    "max_iteration": _Tag("iterations", 1, MOST_EVALS),
}
_AIO = {
    "tdr_factor": _Tag("n_swarms", 1, MAX_DIMENSION),
    "elite_factor": _Tag("elite_share"),
    "reward_rate": _Tag("reward_rate"),
    "penalty_rate": _Tag("penalty_rate"),
}
_PSO = {
    "acceleration_coefficient_1": _Tag("cognitive", 0.0, 100.0),
    "acceleration_coefficient_2": _Tag("social", 0.0, 100.0),
    "maximum_weight": _Tag("inertia", 0.0, 10.0),
    "minimum_weight": _Tag("final_inertia", 0.0, 10.0),
}
_GA = {"crossover_rate": _Tag("crossover_rate"), "mutation_rate": _Tag("mutation_rate")}
_NUMBERS = _SIZES | _AIO | _PSO | _GA
_METHODS = {"pso": (ParticleSwarm, _PSO), "ga": (GeneticAlgorithm, _GA)}


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A policy with its problem's size. `max_evals` pays for the file's iterations in full."""

    policy: Policy
    dimension: int
    max_evals: int


def read_experiment(path: PathLike, optimizer: str | None = None) -> Experiment:
    """Reads an experiment file. `optimizer`, "aio" or "pso", overrides the file's choice.

    Raises:
        ValueError: The file is too large or not XML, or the tag that the message names is wrong.
    """
    if optimizer is not None:
        optimizer = _word("optimizer", optimizer, OPTIMIZERS)
    with Path(path).open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    try:
        return _experiment(_parse(data), optimizer)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parse(data: bytes) -> Element:
    if len(data) > MAX_BYTES:
        raise ValueError("an experiment file may be at most 1 MB")
    try:
        return defusedxml.ElementTree.fromstring(data)
    except defusedxml.DefusedXmlException:
        raise ValueError("an experiment file may not declare entities") from None
    except (defusedxml.ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"cannot be read as XML: {error}") from None


def _experiment(root: Element, optimizer: str | None) -> Experiment:
    where = f"<{_name(root)}>"
    children = _children(root, where, ("algorithm", "optimizer"))
    chosen = _values([each for each in children if _name(each) == "optimizer"], where)
    algorithms = [each for each in children if _name(each) == "algorithm"]
    if not 1 <= len(algorithms) <= MAX_POPULATIONS:
        raise ValueError(f"{where} needs 1 to {MAX_POPULATIONS} <algorithm>, one a population")
    populations = {}
    for number, element in enumerate(algorithms, start=1):
        name = element.get("name")
        where = f"<algorithm> {number}" + (f" ({name[:40]!r})" if name else "")
        populations[where] = _values(_children(element, where, [*_NUMBERS, "method"]), where)

    methods = tuple(_method(values, where) for where, values in populations.items())
    sizes, settings = _agreed(populations, _SIZES), _agreed(populations, _AIO)
    for tag, rule in _SIZES.items():
        if rule.setting not in sizes:
            raise ValueError(f"<{tag}> is missing")
    dimension, particles = sizes["dimension"], sizes["n_particles"]
    if dimension * particles > MAX_COORDINATES:
        raise ValueError(f"<dimension> times <population> may be at most {MAX_COORDINATES:,}")
    if settings.get("n_swarms", 1) > dimension:
        raise ValueError(f"<tdr_factor> is {settings['n_swarms']}, above <dimension> {dimension}")

    policy: Policy
    plain = not settings and len(methods) == 1 and isinstance(methods[0], ParticleSwarm)
    if (optimizer or chosen.get("optimizer", "pso" if plain else "aio")) == "aio":
        aio = AIO(n_particles=particles, populations=methods, **settings)
        policy, cost = aio, aio.n_points * min(aio.n_swarms, dimension)
    elif all(isinstance(method, ParticleSwarm) for method in methods):
        coefficients = vars(ParticleSwarm(**_agreed(populations, _PSO)))
        policy, cost = PSO(n_particles=particles, topology="global", **coefficients), particles
    else:
        raise ValueError("<method> ga runs only inside AIO, and the optimizer is pso")
    if cost * sizes["iterations"] > MOST_EVALS:
        raise ValueError(f"<max_iteration> may be at most {MOST_EVALS // cost:,} at these sizes")
    return Experiment(policy, dimension, cost * sizes["iterations"])


def _method(values: dict[str, Any], where: str) -> Method:
    name = values.get("method", "pso")
    kind, tags = _METHODS[name]
    for tag in values:
        if tag in _PSO | _GA and tag not in tags:
            raise ValueError(f"<{tag}> in {where} does not apply to <method> {name}")
    method = kind(**{tags[tag].setting: values[tag] for tag in values if tag in tags})
    if isinstance(method, ParticleSwarm) and method.final_inertia > method.inertia:
        raise ValueError(
            f"<minimum_weight> {method.final_inertia} in {where} is above "
            f"<maximum_weight> {method.inertia}"
        )
    return method


def _agreed(populations: dict[str, dict[str, Any]], tags: dict[str, _Tag]) -> dict[str, Any]:
    """The settings that hold for the whole search. One population may state them for all."""
    settings = {}
    for tag, rule in tags.items():
        stated = {values[tag]: where for where, values in populations.items() if tag in values}
        if len(stated) > 1:
            claims = ", ".join(f"{where} has {value}" for value, where in stated.items())
            raise ValueError(f"the populations disagree on <{tag}>: {claims}")
        if stated:
            (settings[rule.setting],) = stated
    return settings


def _name(element: Element) -> str:
    return element.tag.rpartition("}")[2]  # Without its namespace.


def _children(parent: Element, where: str, known: Collection[str]) -> list[Element]:
    """The elements inside. Nothing that might have been meant as a setting is passed over."""
    for text in (parent.text, *(child.tail for child in parent)):
        if text and text.strip():
            raise ValueError(f"{where} has text outside any tag: {text.strip()[:40]!r}")
    for child in parent:
        tag = _name(child)
        if tag not in known:
            close = difflib.get_close_matches(tag[:40].lower(), known, 1)
            hint = f"did you mean <{close[0]}>?" if close else f"it takes {', '.join(known)}"
            raise ValueError(f"<{tag[:40]}> is not a tag of {where}; {hint}")
        for attribute in child.attrib:
            if attribute != "name" and not attribute.startswith("{"):
                raise ValueError(f"<{tag}> has an attribute {attribute[:40]!r}; settings are tags")
    return list(parent)


def _values(elements: list[Element], where: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for element in elements:
        tag, text = _name(element), (element.text or "").strip()
        subject = f"<{tag}> in {where}"
        if tag in values:
            raise ValueError(f"{subject} appears twice")
        if len(element):
            raise ValueError(f"{subject} must hold a value, not <{_name(element[0])[:40]}>")
        if tag in _NUMBERS:
            values[tag] = _number(subject, text, _NUMBERS[tag])
        else:
            values[tag] = _word(subject, text, _METHODS if tag == "method" else OPTIMIZERS)
    return values


def _word(subject: str, text: str, words: Collection[str]) -> str:
    if text.lower() not in words:
        raise ValueError(f"{subject} must be {' or '.join(words)}, not {text[:40]!r}")
    return text.lower()


def _number(subject: str, text: str, rule: _Tag) -> float:
    whole = isinstance(rule.least, int)
    numerator, slash, denominator = text.partition("/")
    try:
        number = float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError):
        number = math.nan
    # 10.000 is ten in some countries and ten thousand in others.
    ambiguous = re.fullmatch(r"\+?\d{1,3}\.\d{3}", text)
    if not rule.least <= number <= rule.most or (whole and (number % 1 or ambiguous)):
        kind = "a whole number, without separators," if whole else "a number, as 0.5 or 1/2,"
        raise ValueError(
            f"{subject} must be {kind} from {rule.least:.0f} to {rule.most:.0f}, not {text[:40]!r}"
        )
    return int(number) if whole else number
