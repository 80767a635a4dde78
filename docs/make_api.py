"""Write docs/api.md from the signatures and docstrings of the public names."""

import importlib
import inspect
from pathlib import Path

import lumen_id

PACKAGES = "datasets models estimators fitting diagnosis control engine fmi live evaluation reports".split()  # noqa: SIM905


def _row(name: str, value: object) -> str:
    if not (inspect.isfunction(inner := getattr(value, "py_func", value)) or inspect.isclass(inner)):
        return f"| `{name}` | {'A table of values' if isinstance(value, dict | tuple) else 'A type'} |"
    parameters = [] if inspect.isclass(inner) else list(inspect.signature(inner).parameters.values())
    shown = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY or p.default is p.empty]
    call = "" if inspect.isclass(inner) else f"({', '.join(shown + ['…'] * (len(shown) < len(parameters)))})"
    summary = " ".join((inspect.getdoc(inner) or "").split("\n\n")[0].split()).replace("``", "`")
    return f"| `{name}{call}` | {summary.rstrip(':').replace('|', '/')} |"


def main() -> None:
    top = [name for name in lumen_id.__all__ if name not in PACKAGES]
    lines = [
        "# API reference\n",
        "`help(name)` gives each one's options. Names that are not listed here are private and may change.\n",
        f"`lumen_id` itself offers {', '.join(f'`{name}`' for name in top)}.",
    ]
    for package in PACKAGES:
        module = importlib.import_module(f"lumen_id.{package}")
        lines += [f"\n## lumen_id.{package}\n", f"{module.__doc__}\n", "| Name | Purpose |", "| --- | --- |"]
        lines += [_row(name, getattr(module, name)) for name in sorted(module.__all__, key=str.lower)]
    Path(__file__).with_name("api.md").write_text("\n".join(lines) + "\n", "utf-8")


if __name__ == "__main__":
    main()
