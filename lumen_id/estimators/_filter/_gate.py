"""What a filter remembers in order to tell good samples from bad. `_gate_kernels` has the rules."""

import numpy as np

from lumen_id._compiled import Record
from lumen_id.estimators._filter._gate_kernels import GLITCH
from lumen_id.models import Channels

# A command is no command this many training ranges beyond that range. A percentage for a fraction is further.
_WILD_COMMAND = 10.0
# Ranges that are not declared are taken to be this many scales wide, for that purpose.
_UNDECLARED = 10.0
# How far an ordinary value may lie beyond the training range, in scales.
_COMMAND_MARGIN, _READING_MARGIN = 0.25, 0.5
_QUIETEST = 1e-4  # the least noise of a sensor, in scales
_REPLAY = 10 * (GLITCH + 1)  # samples that are kept, which suffices for a sensor at a tenth of the rate


class Gate(Record):
    """Ranges are a row of lower and a row of upper ends."""

    glitches: bool  # whether outliers and repeats are left out at all
    questions_repeats: bool  # whether a repeated reading that the prediction leaves behind counts as frozen
    # Per known input.
    command_scale: np.ndarray
    usual_commands: np.ndarray
    possible_commands: np.ndarray
    commands: np.ndarray  # the last ones that were believed
    variances: np.ndarray  # of their error, as white noise
    usual_gaps: np.ndarray  # the gap before the last value, which a command logged at a lower rate repeats
    leaps: np.ndarray  # samples in a row at an unusual value
    # Per sensor.
    nominal: np.ndarray
    noise: np.ndarray
    usual_readings: np.ndarray
    ends: np.ndarray  # of the training range, where a sensor may clip
    believed: np.ndarray  # the last reading that was used
    outliers: np.ndarray  # readings in a row that were held back
    last: np.ndarray  # the last reading, used or not
    repeats: np.ndarray  # how often it has come again
    usual_repeats: np.ndarray  # how often the one before did
    stairs: np.ndarray  # how many readings in a row have come about equally often
    closest: np.ndarray  # its least distance from the prediction
    lag: np.ndarray  # the cumulative sum of how much further it has been, in standard deviations
    evidence: np.ndarray  # for a jump, when the reading last changed
    changes: np.ndarray  # the last two changes of the reading
    resolution: np.ndarray  # the least change, or 0 before the first
    jitter: np.ndarray  # the recent share of changes that zigzag as noise does
    stale: np.ndarray  # whether its repeats are left out until it changes
    # The samples since a reading was first held back.
    kept: np.ndarray  # how many
    kept_commands: np.ndarray
    kept_variances: np.ndarray
    kept_readings: np.ndarray
    kept_verdicts: np.ndarray
    restarted: np.ndarray

    def __init__(
        self, inputs: Channels, outputs: Channels, *, glitches: bool, questions_repeats: bool
    ) -> None:
        self.glitches, self.questions_repeats = bool(glitches), bool(questions_repeats)
        self.command_scale, nominal = inputs.array("scale"), inputs.array("nominal")
        self.usual_commands = _range(inputs, _COMMAND_MARGIN)
        declared = np.isfinite(self.usual_commands).all(axis=0)
        width = np.where(declared, np.ptp(self.usual_commands, axis=0), _UNDECLARED * self.command_scale)
        reach = _WILD_COMMAND * width + np.abs(nominal)
        self.possible_commands = np.where(declared, self.usual_commands, nominal) + np.array([-reach, reach])
        self.nominal, self.usual_readings = outputs.array("nominal"), _range(outputs, _READING_MARGIN)
        self.noise = np.maximum(outputs.array("noise"), _QUIETEST * outputs.array("scale"))
        self.ends = _range(outputs, 0.0)
        known, m = len(inputs), len(outputs)
        reals = {
            "commands variances": known,
            "believed last closest lag evidence resolution jitter": m,
            "changes": (m, 2),
            "kept_commands kept_variances": (_REPLAY, known),
            "kept_readings": (_REPLAY, m),
        }
        whole = {
            "usual_gaps leaps": known,
            "outliers repeats usual_repeats stairs": m,
            "kept": 1,
            "kept_verdicts": (_REPLAY, m),
        }
        self.allocate({np.float64: reals, np.int64: whole, np.bool_: {"stale": m, "restarted": 1}})
        self.reset()

    def reset(self) -> None:
        self.memory.fill(0)
        self.believed[:] = self.last[:] = np.nan

    def possible(self, commands: np.ndarray) -> np.ndarray:
        """Which of these commands are neither missing nor wild."""
        return (commands >= self.possible_commands[0]) & (commands <= self.possible_commands[1])

    def keep_estimate(self) -> None:
        """The estimate was set from outside. It is not to be rewound if the readings held back prove true."""
        self.kept[0] = 0


def _range(channels: Channels, margin: float) -> np.ndarray:
    beyond = margin * channels.array("scale")
    return np.array([channels.array("low") - beyond, channels.array("high") + beyond])
