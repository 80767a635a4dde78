"""Results show a summary in a notebook, and give their main picture as a figure."""

import pytest
from matplotlib.figure import Figure

import lumen_id
from lumen_id.datasets import Runs
from lumen_id.fitting import compare

MARKUP = "<b>$x^$"


def _diagnoser(heater):
    return lumen_id.fit_diagnoser(heater.runs(range(20, 24)), model=heater.model("linear"), workers=1)


def _scores(heater):
    run = heater.run(30)
    run["pressure"][150:] += 2
    run["fault"] = "time", ["healthy"] * 150 + [MARKUP] * 150
    return lumen_id.score(_diagnoser(heater), run, label="fault")


def _comparison(heater):
    channels = {"inputs": ["u_valve", "u_power"], "outputs": ["pressure"]}
    return compare(heater.runs(range(4)), **channels, families=["process"], effort="quick", workers=1)


RESULTS = {
    "runs": (lambda heater: Runs([heater.run(0).rename(pressure=MARKUP)]), "1 run, with 300 samples"),
    "model": (lambda heater: heater.model("linear"), "ARX on the same data"),
    "validation": (lambda heater: lumen_id.validate(heater.model("linear"), heater.run(50)), "temperature"),
    "comparison": (_comparison, "process"),
    "diagnoser": (_diagnoser, "<td>sensor_pressure</td>"),
    "scores": (_scores, "Of 1 faults, 1 were detected"),
    "review": (lambda heater: lumen_id.review(heater.run(0)), "<td>run_0</td>"),
    "life": (
        lambda heater: lumen_id.life(heater.model("linear"), heater.runs(range(3)), limits={"wear": 0.5}),
        "<td>wear</td>",
    ),
}


@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_shows_itself(heater, kind):
    make, words = RESULTS[kind]
    html, figure = (result := make(heater))._repr_html_(), result.plot()
    assert words in html and "<b>" not in html
    assert isinstance(figure, Figure) and figure.axes[0].has_data()
    assert figure._repr_png_().startswith(b"\x89PNG")
