"""Run the tutorials as written, each in an empty folder, and keep their pictures in docs/images.

Name some, as in `python docs/make_pictures.py fit review`, to run only those.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).resolve().parent


def main(names: list[str]) -> None:
    for name in names or [page.stem.removeprefix("tutorial-") for page in sorted(DOCS.glob("tutorial-*.md"))]:
        text, variables = (DOCS / f"tutorial-{name}.md").read_text("utf-8"), {}
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for language, code in re.findall(r"^```(python|sh)\n(.*?)^```", text, re.S | re.M):
                if language == "python":
                    exec(code, variables)
                else:
                    subprocess.run(["bash", "-eo", "pipefail", "-c", code], check=True)
            with Image.open(f"{name}.png") as picture:
                small = picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)
                small.save(DOCS / "images" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main(sys.argv[1:])
