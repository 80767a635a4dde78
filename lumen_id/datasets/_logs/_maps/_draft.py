"""A first draft of a channel map, from a summary of the logs."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from lumen_id.datasets._recording import unused
from lumen_id.datasets._settings import Settings

if TYPE_CHECKING:
    from lumen_id.datasets._logs._summary import Summary


def draft_lines(summary: "Summary") -> Iterator[str]:
    import tomli_w

    yield "# A draft of a channel map. Rename the tables, check units and roles, then pass it with --map."
    chosen = {
        key: value for key, value in vars(summary.settings).items() if value != getattr(Settings(), key)
    }
    yield tomli_w.dumps(chosen)
    taken = {"time"}
    for source in summary.runs[0].channels:
        seen = [run.channels[source] for run in summary.runs if source in run.channels]
        if len(seen) < len(summary.runs):
            yield f"# {source!r} is not in every log, so it is left as it is.\n"
            continue
        name = unused(
            re.sub(r"\W+", "_", source).strip("_") or "channel",
            taken | (summary.runs[0].channels.keys() - {source}),
        )
        taken.add(name)
        channel = seen[0]
        rule = {"source": source, "role": channel.role}
        rule |= {} if channel.labels or not channel.unit else {"to": channel.unit}
        lines = [tomli_w.dumps({"channels": {name: rule}}).rstrip()]
        if not channel.labels:
            lines += ['# unit = ""'] * (not channel.unit)
            low, high = np.fmin.reduce([c.min for c in seen]), np.fmax.reduce([c.max for c in seen])
            lines.append(f"# valid = [{low:.6g}, {high:.6g}]  # the recorded range")
        lines += [
            f"# {problem}" for problem in dict.fromkeys(p for other in seen[:20] for p in other.problems)
        ]
        yield "\n".join([*lines, ""])
    yield '# [channels.r_of]\n# formula = "m_lox / m_lng"\n'
