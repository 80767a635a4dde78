"""Gathering the samples of an oversampled signal into the monitor's steps."""

import numpy as np
from numpy.typing import ArrayLike

from lumen_id._errors import LumenError
from lumen_id.diagnosis._averaging import block_means
from lumen_id.models import Ports


class Blocks:
    """With ``feedback``, each measurement waits for the commands that a log would hold beside it."""

    def __init__(self, ports: Ports, stride: int, feedback: bool) -> None:
        self._ports, self._feedback, self._p = ports, feedback, len(ports.commands)
        self._rows = np.empty((stride, self._p + len(ports.outputs)))
        self.reset()

    def reset(self) -> None:
        self.readings, self._filled, self._flag = (
            np.full(len(self._ports.outputs), np.nan),
            -self._feedback,
            False,
        )

    def add(
        self, commands: ArrayLike, measurements: ArrayLike, flag: bool
    ) -> tuple[np.ndarray, np.ndarray, bool] | None:
        """The means, and whether there was any flag, once a block is whole."""
        row, previous = self._rows[self._filled], self.readings
        try:
            row[: self._p] = np.reshape(np.array(commands, np.float64), self._p)
            self.readings = np.reshape(np.array(measurements, np.float64), len(previous))
        except (TypeError, ValueError) as error:
            raise LumenError(
                f"The monitor takes the inputs {', '.join(self._ports.commands.names) or '(none)'} and the "
                f"measurements {', '.join(self._ports.outputs.names)}, as numbers in that order: {error}."
            ) from error
        row[self._p :] = previous if self._feedback else self.readings
        self._filled, self._flag = self._filled + 1, self._flag or flag
        if self._filled < len(self._rows):
            return None
        means, flag, self._filled, self._flag = (
            block_means(self._rows, len(self._rows))[0],
            self._flag,
            0,
            False,
        )
        return means[: self._p], means[self._p :], flag
