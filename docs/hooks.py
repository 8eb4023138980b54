"""Brings the README, the changelog and the examples into the site, so that their links work."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    for path in map(ROOT.joinpath, ["README.md", "CHANGELOG.md", "LICENSE"]):
        name = path.name.replace("README", "index")
        files.append(
            File.generated(config, name, content=path.read_text().replace("](docs/", "]("))
        )
    for path in (ROOT / "examples").glob("*.*"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    return markdown.replace("](../", "](")
