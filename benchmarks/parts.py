"""A benchmark as named parts, each of which yields the rows of one table.

A part that runs at its full size writes its rows to `results/`, from which `tables.py` fills the
docs. `--tiny` only shows that it runs.
"""

import argparse
import json
import numbers
import platform
import re
import time
from pathlib import Path

import jax
import loky
import numpy as np
import scipy.stats

from jaxswarm.experiments.text import as_markdown

RESULTS = Path(__file__).parent / "results"


class Over(BaseException):
    """Ends a peer's run."""


def timed(function, *args, **keywords):
    """What the call returns, and its seconds."""
    start = time.perf_counter()
    return jax.block_until_ready(function(*args, **keywords)), time.perf_counter() - start


def interval(values, digits=3):
    """The mean, with its 95% t interval."""
    mean = np.mean(values)
    reach = scipy.stats.t.ppf(0.975, len(values) - 1) * scipy.stats.sem(values)
    return f"{mean:+.{digits}f} [{mean - reach:+.{digits}f}, {mean + reach:+.{digits}f}]"


def _plain(value):
    if isinstance(value, str | bool):
        return value
    if not np.isfinite(value):
        return str(value)
    is_whole = isinstance(value, numbers.Integral) or abs(value) >= 100
    return round(float(value)) if is_whole else float(f"{value:.{4 if 0.99 < value < 1 else 3}g}")


def _machine():
    if jax.default_backend() != "cpu":
        return f"{jax.devices()[0].device_kind}, JAX {jax.__version__}"
    described = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
    name = re.search(r"model name\s*: (.*)", described)
    cores = loky.cpu_count()
    processor = name[1] if name else platform.machine()
    return f"{cores} core{'s' * (cores > 1)} of {processor}, JAX {jax.__version__}"


def main(script, description, parts, **sizes):
    """Runs the chosen parts. Each of `sizes` is an option: its full value, and its tiny one."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = {part.__name__: part for part in parts}
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--tiny", action="store_true", help="a size that only shows that it runs")
    for name, (full, tiny) in sizes.items():
        many = {"nargs": "*", "type": type(full[0])} if isinstance(full, list) else {}
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            **{"type": type(tiny)} | many,
            help=f"by default {'all' if full is None else full}",
        )
    options = parser.parse_args()
    for name in set(options.parts) - set(parts):
        parser.error(f"there is no part {name!r}; choose from {', '.join(parts)}")
    is_full = not options.tiny and all(getattr(options, name) is None for name in sizes)
    for name, values in sizes.items():
        if getattr(options, name) is None:
            setattr(options, name, values[options.tiny])
    for name in options.parts or parts:
        title = parts[name].__doc__.splitlines()[0]
        rows = [{k: _plain(v) for k, v in row.items()} for row in parts[name](options)]
        jax.config.update("jax_enable_x64", False)  # Importing sif2jax turns it on.
        print(f"## {title}\n\n{as_markdown(rows)}\n", flush=True)
        if is_full:
            command = f"python benchmarks/{Path(script).name} {name}"
            record = {"title": title, "command": command, "machine": _machine(), "rows": rows}
            place = "" if jax.default_backend() == "cpu" else f"-{jax.default_backend()}"
            path = RESULTS / f"{Path(script).stem}-{name}{place}.json"
            path.write_text(json.dumps(record, indent=1) + "\n")


def rows_of(name):
    """What a part last wrote, such as "fits-speed"."""
    return json.loads((RESULTS / f"{name}.json").read_text())["rows"]
