"""`fit`: prepare the data, race the candidates, and report on the winner."""

from collections.abc import Mapping, Sequence

from lumen_id._arguments import name_list, whole_number
from lumen_id._errors import check_choice
from lumen_id._families import FAMILIES, learned_families
from lumen_id._progress import log
from lumen_id._threads import one_thread
from lumen_id._workers import Workers
from lumen_id.datasets import Data, channel_name, read
from lumen_id.fitting._checks._delays import declared_delays, find_delays
from lumen_id.fitting._checks._feedback import find_feedback
from lumen_id.fitting._data._auxiliary import auxiliary_targets, other_sensors
from lumen_id.fitting._data._late_outliers import without_late_outliers
from lumen_id.fitting._data._preparation import prepared
from lumen_id.fitting._data._training import Training
from lumen_id.fitting._families._table import EVERY_KIND
from lumen_id.fitting._race import race
from lumen_id.fitting._search._report import announced
from lumen_id.fitting._search._score import one_step_weight
from lumen_id.fitting._search._search import Search
from lumen_id.fitting._search._trainer import Trainer
from lumen_id.models import Model

MAX_ORDER, MAX_HIDDEN = 40, 64


def fit(
    data: Data,
    *,
    inputs: Sequence[str],
    outputs: Sequence[str],
    health: Sequence[str] = (),
    auxiliary: Sequence[str] | None = None,
    family: str | None = None,
    effort: str = "normal",
    order: int | None = None,
    hidden: int | None = None,
    delays: Mapping[str, float] | None = None,
    feedback: bool | None = None,
    keep_idle: bool = False,
    seed: int = 0,
    device: str = "cpu",
    workers: Workers | int | None = None,
) -> Model:
    """Fit a model that predicts ``outputs`` from ``inputs`` over whole runs.

    Candidates of every family race, and cross-validation chooses among them and their means. Missing outputs are
    skipped, and a missing command keeps its last value. Spikes, dropouts and sentinel values are left out. The
    model's ``summary`` has the ``winner``, the ``verdict`` with its ``reason``, and the ``held_out`` errors.

    Args:
        data: Anything that `lumen_id.read` takes.
        inputs: The commands.
        outputs: The sensors to predict.
        health: Health factors that these runs log, and that `lumen_id.track` will estimate.
        auxiliary: Other sensors to learn the states from. The default is any in the log that move with the plant.
        family: Race only this one, such as "linear", "process", "narx" or "ensemble". docs/models.md has each.
        effort: "quick", "normal" or "thorough". Each takes several times as long as the one before.
        order: Fixes the number of states, or for NARX the longest lag.
        hidden: Fixes the number of hidden units.
        delays: Known dead times in seconds, by input or output.
        feedback: Whether a controller set the commands. By default this is detected.
        keep_idle: Learn from all of any long idling, which is otherwise thinned.
        seed: The same seed gives the same model, with any ``workers``.
        device: Where torch trains an ensemble, such as "cuda".

    Example:
        >>> import lumen_id
        >>> from lumen_id.engine import simulate
        >>> logs = simulate("excitation", runs=4, duration=20, envelope="public")
        >>> model = lumen_id.fit(logs, inputs=["u_tfv", "u_tov"], outputs=["p_cc"], effort="quick", auxiliary=[])
        >>> model.summary["held_out"]["p_cc"] < 1.5  # bar
        True
        >>> model.save("model.nc")
    """
    if family is not None:
        check_choice("model family", family, learned_families())
    order = None if order is None else whole_number("order", order, 1, MAX_ORDER)
    hidden = None if hidden is None else whole_number("hidden", hidden, 1, MAX_HIDDEN)
    trainer, runs = Trainer(effort, seed, workers), read(data)
    # The limit on threads reaches only the libraries that are loaded by then, so the family's come first.
    kinds = EVERY_KIND if family is None else FAMILIES[family].load("fit")

    def raced(training: Training, trainer: Trainer) -> Model:
        sample = training.subset(trainer.effort.samples)
        loop = find_feedback(sample, feedback)
        trainer.scale_to(sample.samples * len(sample.ports.outputs))
        trainer.one_step_weight = one_step_weight(loop.strength.max())
        found = find_delays(sample, feedback=loop.found, declared=delays)
        sample, stated = sample.with_delays(found).split().with_folds(), declared_delays(sample, delays)
        targets = auxiliary_targets(runs, sample, others)
        search = Search(sample, loop, stated, trainer, family, order, hidden, device, targets)
        with trainer.progress_bar():
            return race(kinds, search, training)

    with one_thread():
        runs, training = prepared(runs, inputs, outputs, health, keep_idle=keep_idle)
        named = [*training.ports.inputs.names, *training.ports.outputs.names]
        others = (
            other_sensors(runs, named)
            if auxiliary is None
            else [channel_name(runs[0], n) for n in name_list(auxiliary)]
        )
        model = raced(training, trainer)
        if (cleaned := without_late_outliers(training, model)) is not None:
            log.info("The model's residuals show more bad samples, so it is fitted again without them.")
            model = raced(cleaned, Trainer(effort, seed, trainer.workers))
    return announced(model)
