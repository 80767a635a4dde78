"""The fixed-gain predictor runs in the optimiser, in an ensemble and in torch. These tests keep the three alike."""

import numpy as np
import pytest
import torch

from lumen_id.fitting._data._training import Segment, Training
from lumen_id.fitting._families._likelihood import LikelihoodTrainer
from lumen_id.fitting._networks._structure import Form, NetworkStructure
from lumen_id.fitting._optimiser._estimate import Estimate, assess
from lumen_id.models import Channel, Channels, Ensemble, Ports
from lumen_id.models.internal import MemberNoise, Weights

SAMPLES, ORDER = 60, 3


def case(output_delays, gain_size):
    """An ensemble of two like members on signals of unit scale, and a segment with a gap."""
    random = np.random.default_rng(0)
    shapes = [(ORDER, 6), (ORDER, 2), (2, 6), (2, 6), (2, 2), (2, 6)]
    weights = Weights(*(0.3 * random.normal(size=shape) for shape in shapes))
    gain = np.tile(gain_size * random.normal(size=(ORDER, 2)), (2, 1, 1))
    ports = Ports(
        dt=1.0,
        commands=Channels([Channel(name="u"), Channel(name="v", delay=3)]),
        outputs=Channels(Channel(name=n, delay=d) for n, d in zip("yz", output_delays, strict=True)),
    )
    noise = MemberNoise(gain, np.zeros((2, 4)), np.zeros((2, 4, 1)), np.zeros((2, 1, 6)))
    inputs, outputs = random.normal(size=(2, SAMPLES, 2)).astype(np.float32)
    outputs[20:25, 0] = outputs[: max(output_delays)] = np.nan
    segment = Segment(0, inputs, outputs, np.zeros(SAMPLES, np.int8), at_rest=False)
    return Ensemble(ports, [weights, weights], noise), Training(ports, (segment,))


def ensemble_predictions(model, segment):
    states = model.divide(model.augment(np.zeros(model.order), segment.inputs[0]), segment.inputs[0])
    return model.one_step(segment.inputs, segment.outputs, states)[0][:, 0]


# The optimiser moves a late measurement back in time, so under a gain it agrees only without such dead times.
@pytest.mark.parametrize(("output_delays", "gain_size"), [((0, 0), 0.2), ((1, 4), 0.0)])
def test_the_optimiser_agrees_with_an_ensemble(output_delays, gain_size):
    model, training = case(output_delays, gain_size)
    weights, (segment,), residuals = model.weights[0], training.segments, []
    structure = NetworkStructure(weights, Form("neural", SAMPLES), np.ones(ORDER))
    assess(
        Estimate(structure, weights.flatten(), model.noise.gain[0], np.zeros((1, ORDER))), training, residuals
    )
    np.testing.assert_allclose(
        residuals[0], segment.outputs - ensemble_predictions(model, segment), atol=1e-12
    )


def test_torch_agrees_with_an_ensemble():
    model, training = case((1, 4), 0.2)
    trainer = LikelihoodTrainer(model, model.weights, training, False, "cpu")
    inputs, measured, seen = (
        values[:, None, None].expand(-1, 2, 1, -1)
        for values in (trainer._inputs, trainer._outputs, trainer._seen)
    )
    _, predicted = trainer._roll(torch.zeros(2, 1, ORDER), inputs, measured, seen)
    expected = ensemble_predictions(model, training.segments[0])
    np.testing.assert_allclose(predicted.detach()[:, 0, 0], expected, atol=1e-5)
