"""Runs the Python on a page. As a script, it rewrites the outputs that the pages named show.

    python docs/snippets.py README.md docs/fits.md

The `text` block that directly follows a `python` block is what that prints.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

SNIPPET = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```\n)?", re.DOTALL)


def printed_by(code, names):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(compile(code, "<snippet>", "exec"), names)
    return "".join(f"{line.rstrip()}\n" for line in output.getvalue().splitlines())


def refreshed(text):
    names = {"__name__": "__main__"}

    def with_output(snippet):
        output = printed_by(snippet[1], names)
        return f"```python\n{snippet[1]}```\n" + f"\n```text\n{output}```\n" * bool(output)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return SNIPPET.sub(with_output, text)


if __name__ == "__main__":
    for page in map(Path, sys.argv[1:]):
        page.write_text(refreshed(page.read_text()))
