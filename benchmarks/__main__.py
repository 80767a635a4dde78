"""Run benchmark topics, and rewrite their sections of docs/results.md."""

import argparse
import importlib
import re
from pathlib import Path

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "results.md"
TOPICS = {
    path.stem: path.parent.name for path in sorted(HERE.glob("*/[a-z]*.py"), key=lambda path: path.stem)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "data", type=Path, help="the folder of outside data; docs/results.md lists its layout"
    )
    parser.add_argument("topics", nargs="*", help=f"default: all of {', '.join(TOPICS)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"unknown topic: {', '.join(unknown)}")
    for topic in arguments.topics or TOPICS:
        tables = importlib.import_module(f"benchmarks.{TOPICS[topic]}.{topic}").run(arguments.data.resolve())
        title = f"## {topic.replace('_', ' ').capitalize()}\n"
        section = "\n".join([title, *(table.markdown() for table in tables)])
        print(section, flush=True)
        parts = re.split(r"(?m)^(?=## )", PAGE.read_text("utf-8"))
        place = next((i for i, part in enumerate(parts) if part.startswith(title)), len(parts))
        parts[place : place + 1] = [section]
        PAGE.write_text("\n\n".join(part.rstrip() for part in parts) + "\n", "utf-8")


if __name__ == "__main__":
    main()
