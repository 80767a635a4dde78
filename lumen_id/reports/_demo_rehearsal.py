"""The demo's later steps on a toy plant. Run beside the fit, they leave their compiled code in the cache."""

import numpy as np

from lumen_id import control, diagnosis
from lumen_id._workers import Workers
from lumen_id.datasets import make_run
from lumen_id.models import Channel, Channels, Network, Ports
from lumen_id.models.internal import Weights

_SAMPLES, _DT, _NOISE = 1000, 0.05, 0.01


def rehearse_diagnosis() -> None:
    model, random = _lag(), np.random.default_rng(0)
    commands = random.uniform(-1, 1, (_SAMPLES, 1))
    readings = model.simulate(commands) + _NOISE * random.standard_normal(commands.shape)
    run = make_run(_DT * np.arange(_SAMPLES), {"u": commands[:, 0], "y": readings[:, 0]})
    diagnosis.diagnose(diagnosis.fit_diagnoser(run, model=model, workers=Workers(1)), run)


def rehearse_control() -> None:
    model = _lag()
    task = control.model_task(model, {"y": 0.5})
    control.run_episode(control.TrackingEnv(control.ModelScenario(model, task)), control.Mpc(model, task))


def _lag() -> Network:
    """``x' = 0.8 x + 0.2 u`` and ``y = x``."""
    command = Channel(name="u", low=-1.0, high=1.0)
    output = Channel(name="y", low=-1.0, high=1.0, noise=_NOISE)
    mixing, hidden = np.empty((1, 0)), np.empty((0, 3))
    weights = Weights(
        np.array([[0.8, 0.2, 0.0]]), mixing, hidden, np.array([[1.0, 0.0, 0.0]]), mixing, hidden
    )
    return Network(Ports(dt=_DT, commands=Channels([command]), outputs=Channels([output])), weights)
