"""A remaining life in words and as a table. Printing these loads no plotting library."""

import numpy as np

from lumen_id.estimators import Life, RemainingLife

UNITS = {"seconds": "s of firing", "firings": "firings"}
_NAMED = 12  # firings whose order is spelled out


def life_summary(life: Life) -> str:
    """The remaining life in plain words."""
    problems = "".join(f"Problem with the model: {problem} " for problem in life.model_problems)
    caveat = f"Not assessed. {life.not_assessed} Going by what is known: " * (life.status == "not assessed")
    return problems + caveat + _prediction(life)


def order_words(life: Life) -> str:
    """The order in which the firings were taken, and what it rests on."""
    names = life.order["firings"]
    shown = names if len(names) <= _NAMED else [*names[: _NAMED // 2], "...", *names[-_NAMED // 2 :]]
    return f"Firings, oldest first by {life.order['basis']}: {', '.join(shown)}."


def _prediction(life: Life) -> str:
    remaining, unit = life.remaining, UNITS[life.clock]
    if remaining.median == 0:
        past = [name for name, own in remaining.by_limit.items() if own.median == 0]
        text = f"No life remains: {' and '.join(past) or 'a factor'} has reached its limit."
    elif np.isinf(remaining.median):
        low = remaining.interval()[0]
        text = "No trend leads to a limit."
        text += f" With 95 % probability, more than {_round(low)} {unit} remain." if low < np.inf else ""
    else:
        count = f", or {_round(remaining.median / life.firing_length)} firings" * (life.clock == "seconds")
        text = f"About {_round(remaining.median)} {unit} remain{count}."
        text += f" The 90 % interval is {_span(remaining)} {unit}."
        if len(remaining.by_limit) > 1:
            text += f" {min(remaining.by_limit, key=lambda n: remaining.by_limit[n].median)} comes first."
    for group in life.inseparable:
        text += f" The sensors cannot tell {' from '.join(group)}, so the wear may be in any of them."
    return text


def life_table(life: Life) -> tuple[list[str], list[list[object]]]:
    """The header, and a row for each limit."""
    last, own = life.firings[-1], life.remaining.by_limit
    header = ["Factor", "Now", "Std", "Limit"] + [f"Remaining ({life.clock})", "90 % interval"] * bool(own)
    return header, [
        [name, last["health"][name], f"{last['health_std'][name]:.2g}", limit]
        + ([_round(own[name].median), _span(own[name])] if own else [])
        for name, limit in life.limits.items()
    ]


def _span(remaining: RemainingLife) -> str:
    low, high = remaining.interval()
    if np.isinf(high):
        return "not in sight" if np.isinf(low) else f"at least {_round(low)}"
    return f"{_round(low)} to {_round(high)}"


def _round(value: float) -> str:
    return "not in sight" if np.isinf(value) else f"{float(f'{value:.3g}'):,.12g}"
