from contextlib import contextmanager

import numpy as np

from lumen_id import validate
from lumen_id.datasets import make_run
from lumen_id.fitting._networks._structure import linear_weights
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.reports import validation_report
from lumen_id.reports._page import Page


def test_of_many_outputs_the_grids_show_the_worst(tmp_path, monkeypatch):
    random, names = np.random.default_rng(0), [f"y{j}" for j in range(15)]
    outputs = Channels(Channel(name=name, noise=0.01) for name in names)
    ports = Ports(dt=1.0, commands=Channels([Channel(name="u")]), outputs=outputs)
    model = Network(ports, linear_weights(np.array([[0.5, 0.5, 0.0]]), np.tile([1.0, 0.0, 0.0], (15, 1))))
    u = np.repeat(np.r_[0, random.uniform(-1, 1, 29)], 10)
    readings = model.simulate(u[:, None]) + 0.01 * random.normal(size=(300, 15))
    readings[:, -1] += 0.2 * np.roll(u, 3)
    validation = validate(
        model, make_run(np.arange(300), {"u": u, **dict(zip(names, readings.T, strict=True))})
    )
    labels, figure = [], Page.figure

    @contextmanager
    def watched(*arguments, **options):
        with figure(*arguments, **options) as axes:
            yield axes
            labels.append({axis.get_ylabel() for axis in axes.flat} & set(names))

    monkeypatch.setattr(Page, "figure", watched)
    validation_report(validation, tmp_path / "report.html")
    assert [(len(shown), "y14" in shown) for shown in labels[:2]] == [(12, True), (12, True)]
    assert "the 12 outputs with the largest errors" in (tmp_path / "report.html").read_text("utf-8")
