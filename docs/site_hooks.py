"""For `mkdocs build`: the README is the site's first page, and the examples that pages link to are copied in."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
_EXAMPLE = re.compile(r"\]\(\.\./([^)]+)\)")


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    linked = {path for page in files.documentation_pages() for path in _EXAMPLE.findall(page.content_string)}
    files.append(File.generated(config, "index.md", content=readme))
    for path in sorted(linked):
        files.append(File.generated(config, f"examples/{path}", abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return _EXAMPLE.sub(r"](examples/\1)", markdown)
