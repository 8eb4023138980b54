"""A benchmark as named parts, each of which yields the rows of one table."""

import argparse
import time

import jax

from jaxswarm.experiments.text import as_markdown


def timed(function, *args, **keywords):
    """What the call returns, and its seconds."""
    start = time.perf_counter()
    return jax.block_until_ready(function(*args, **keywords)), time.perf_counter() - start


def parser_for(parts, description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    return parser


def run(parts, parser):
    """Prints the chosen parts as Markdown, each under its docstring."""
    options = parser.parse_args()
    for name in set(options.parts) - set(parts):
        parser.error(f"there is no part {name!r}; choose from {', '.join(parts)}")
    for name in options.parts or parts:
        table = as_markdown(list(parts[name](options)))
        print(f"## {parts[name].__doc__}\n\n{table}\n", flush=True)
