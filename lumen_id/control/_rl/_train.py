"""`train_policy`: from a model and a task to a policy."""

from dataclasses import asdict, replace

import numpy as np

from lumen_id._arguments import number, whole_number
from lumen_id._errors import LumenError, check_choice, import_extra
from lumen_id._progress import advance, log, progress_bar
from lumen_id._threads import one_thread
from lumen_id._workers import Workers
from lumen_id.control._design._specification import TaskOption
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._pi._tuning import tune_pi
from lumen_id.control._policy._observation import PolicyDesign
from lumen_id.control._policy._policy import Actor, Policy
from lumen_id.control._rl._batch import Snapshot, TrainingBatch
from lumen_id.control._rl._episodes import Randomisation, SurrogateScenario
from lumen_id.control._rl._setup import surrogate_and_task
from lumen_id.control._simulation._episode import stream
from lumen_id.control._simulation._starts import as_starts
from lumen_id.control._task._task import Reward
from lumen_id.datasets import Data, make_run
from lumen_id.diagnosis import Capability, Diagnoser, fit_capability
from lumen_id.models import Model

# For each algorithm, the default number of steps and the most episodes that run side by side.
ALGORITHMS = {"ppo": (500_000, 32), "sac": (300_000, 16), "td3": (300_000, 16)}
MIN_STEPS, MAX_STEPS = 1000, 10**9
_COVERED = 60_000  # the most steps of the trained policy that define its capability
_STEPS_PER_PLACE = 4000  # a short training runs fewer episodes side by side
_REPORTS = 10
_UNTRAINED = Actor((), "tanh", False)


def train_policy(
    model: Model | Diagnoser | Data,
    task: TaskOption,
    *,
    starts: Data | None = None,
    algorithm: str = "ppo",
    steps: int | None = None,
    design: PolicyDesign = PolicyDesign(),  # noqa: B008
    randomisation: Randomisation = Randomisation(),  # noqa: B008
    curriculum: bool = True,
    reward: Reward = Reward(shutdown=50.0),  # noqa: B008
    smoothness: float = 0.2,
    discount: float = 0.95,
    gains: PIGains | None = None,
    seed: int = 0,
    device: str = "cpu",
    effort: str = "normal",
    workers: Workers | int | None = None,
) -> Policy:
    """Train a policy inside a surrogate, with stable-baselines3. The plant itself is never run.

    Args:
        model: The surrogate. With a diagnoser, its model is the surrogate and its monitor gives the context,
            so the policy also learns to live with wrong sensors and stuck valves. From logs, it is the model
            that `design` would fit.
        task: A `Task`, or the file or tables that `design` takes.
        starts: Logged runs, such as start-ups. Episodes begin where these began, and not at rest.
        algorithm: ``ppo``, which suits a fast surrogate best, ``sac`` or ``td3``.
        steps: Of the surrogate. The default is 500,000 for PPO and 300,000 otherwise.
        curriculum: Widen the set points first, then bring in the randomisation, then the noise.
        smoothness: The cost in reward of moving a command by its whole range.
        discount: Per sample. 0.95 looks about 20 samples ahead.
        gains: Of the PI that takes over, or that the policy corrects. The default is tuned in the surrogate.
        device: Where the networks train, such as ``cuda``.
        effort, workers: Of the fit to logs.
    """
    check_choice("algorithm", algorithm, ALGORITHMS)
    usual_steps, most_places = ALGORITHMS[algorithm]
    steps = whole_number("steps", usual_steps if steps is None else steps, MIN_STEPS, MAX_STEPS)
    seed, smoothness = whole_number("seed", seed, 0, 2**32 - 1), number("The smoothness", smoothness, 0)
    if not 0 < number("The discount", discount) < 1:
        raise LumenError(f"The discount must lie between 0 and 1, not {discount}.")
    import_extra("stable_baselines3", "rl")
    from lumen_id.control._rl._agents import check_device, learn

    check_device(device)
    source, task = surrogate_and_task(model, task, effort, seed, workers)
    diagnoser, model = (source, source.model) if isinstance(source, Diagnoser) else (None, source)
    outputs, dt = model.ports.outputs, model.ports.dt
    policy = Policy(
        actor=_UNTRAINED, design=design, task=task, sensors=outputs, dt=dt, model=model, diagnoser=diagnoser
    )
    diagnosed = bool(diagnoser and design.context)
    beginnings = None if starts is None else as_starts(model, starts)
    scenario = SurrogateScenario(policy.tracked_model or model, task, randomisation, diagnosed, beginnings)
    with one_thread():
        # Tune the PI, on episodes without faults.
        gains = gains or tune_pi(model, replace(scenario, randomisation=replace(randomisation, faults=0.0)))
        policy = replace(policy, gains=gains)

        # Train the network. It sees neither a fault's name nor the diagnoser's capability, and both take time.
        lean = replace(policy, diagnoser=diagnoser and replace(diagnoser, examples=None, capability=None))
        size = int(np.clip(steps // _STEPS_PER_PLACE, 4, most_places))
        stages = _Curriculum(scenario, steps, curriculum)
        batch = TrainingBatch(scenario, size, lean, reward=reward, smoothness=smoothness, seed=seed)
        with progress_bar("Training", 1.0):
            actor = learn(batch, algorithm, steps, stages.report, discount=discount, seed=seed, device=device)
        if not all(np.isfinite(layer).all() for layer in actor.layers):
            raise LumenError("Training diverged. Check that the model is stable over the commands' ranges.")
        summary = {"algorithm": algorithm, "steps": batch.steps, "seed": seed, "curriculum": curriculum}
        summary |= {"randomisation": asdict(randomisation), "mean_rewards": stages.mean_rewards}

        # Run it at full difficulty, for its errors and its capability.
        scenario.advance_to(1.0)
        episodes = _rehearse(actor, batch, max(min(_COVERED, steps // 4) // size, round(task.duration / dt)))
        errors = 100 * np.vstack([episode.errors[:-1] for episode in episodes]).mean(axis=0)
        summary["errors"] = dict(zip(task.tracked, errors.tolist(), strict=True))
        return replace(policy, actor=actor, capability=_capability(policy, episodes, seed), summary=summary)


class _Curriculum:
    """Takes a scenario through the curriculum as training goes on, and logs the mean reward."""

    def __init__(self, scenario: SurrogateScenario, steps: int, curriculum: bool) -> None:
        self._scenario, self._steps, self._curriculum = scenario, steps, curriculum
        self.mean_rewards, self._recent, self._done = list[float](), list[float](), 0.0
        scenario.advance_to(0.0 if curriculum else 1.0)

    def report(self, progress: float, reward: float) -> None:
        self._scenario.advance_to(progress if self._curriculum else 1.0)
        self._recent.append(reward)
        advance(progress - self._done)
        self._done = progress
        if progress * _REPORTS >= len(self.mean_rewards) + 1:
            self.mean_rewards.append(float(np.mean(self._recent)))
            log.info(f"{progress:4.0%} of {self._steps:,} steps: mean reward {self.mean_rewards[-1]:.3f}")
            self._recent.clear()


def _rehearse(actor: Actor, batch: TrainingBatch, samples: int) -> list[Snapshot]:
    """The trained policy's episodes. The fields of each have a row per sample."""
    observations, snapshots = batch.reset(stagger=False), []
    for _ in range(samples):
        snapshots.append(batch.snapshot())
        observations = batch.step(actor(observations)).observations
    whole = Snapshot(*map(np.array, zip(*snapshots, strict=True)))
    return [
        Snapshot(*(field[rows, place] for field in whole))
        for place in range(batch.size)
        for rows in np.split(np.arange(samples), np.flatnonzero(whole.samples[:, place] == 0)[1:])
        if len(rows) > 2
    ]


def _capability(policy: Policy, episodes: list[Snapshot], seed: int) -> Capability:
    """A model states one noise level per sensor, and a real one varies. So up to twice that is allowed."""
    rng, noise, runs = stream(seed, "capability"), policy.sensors.array("noise"), []
    inputs, outputs, references = policy.task.command_names, policy.sensors.names, policy.task.reference_names
    for episode in episodes:  # a log pairs each reading with the command that follows it
        readings = episode.readings[:-1]
        readings += rng.uniform(0, np.sqrt(3)) * noise * rng.standard_normal(readings.shape)
        table = np.hstack([episode.commands[1:], readings, episode.setpoints[:-1]])
        channels = dict(zip(inputs + outputs + references, table.T, strict=True))
        runs.append(make_run(policy.dt * np.arange(len(table)), channels))
    return fit_capability(runs, inputs=inputs, outputs=outputs, references=references, seed=seed)
