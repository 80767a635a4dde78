"""`train_policy`: from a model and a task to a policy."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lumen_id._arguments import number, whole_number
from lumen_id._errors import LumenError, check_choice, import_extra
from lumen_id._files import PathLike
from lumen_id._progress import log
from lumen_id.control._pi._pi import PIGains
from lumen_id.control._pi._tuning import tune_pi
from lumen_id.control._policy._observation import PolicyDesign
from lumen_id.control._policy._policy import Actor, Policy, make_monitor
from lumen_id.control._rl._batch import TrainingBatch
from lumen_id.control._rl._episodes import Randomisation, SurrogateScenario
from lumen_id.control._rl._setup import as_surrogate, modelled_part
from lumen_id.control._simulation._episode import stream
from lumen_id.control._task._task import Reward, Task
from lumen_id.datasets import make_run
from lumen_id.diagnosis import Capability, Diagnoser, fit_capability
from lumen_id.models import Model

# For each algorithm, the default number of steps and the most episodes that run side by side.
ALGORITHMS = {"ppo": (500_000, 32), "sac": (300_000, 16), "td3": (300_000, 16)}
MIN_STEPS, MAX_STEPS = 1000, 10**9
_COVERED = 60_000  # the most steps of the trained policy that define its capability
_REPORTS = 10


def train_policy(
    model: Model | Diagnoser | PathLike,
    task: Task,
    *,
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
) -> Policy:
    """Train a policy inside a surrogate, with stable-baselines3. The plant itself is never run.

    Args:
        model: The surrogate. With a diagnoser, its model is the surrogate and its monitor gives the context,
            so the policy also learns to live with wrong sensors and stuck valves.
        algorithm: ``ppo``, which suits a fast surrogate best, ``sac`` or ``td3``.
        steps: Of the surrogate. The default is 500,000 for PPO and 300,000 otherwise.
        curriculum: Widen the set points first, then bring in the randomisation, then the noise.
        smoothness: The cost in reward of moving a command by its whole range.
        discount: Per sample. 0.95 looks about 20 samples ahead.
        gains: Of the PI that takes over, or that the policy corrects. The default is tuned in the surrogate.
        device: Where the networks train, such as ``cuda``.
    """
    check_choice("algorithm", algorithm, ALGORITHMS)
    steps = whole_number("steps", ALGORITHMS[algorithm][0] if steps is None else steps, MIN_STEPS, MAX_STEPS)
    seed, smoothness = whole_number("seed", seed, 0, 2**32 - 1), number("The smoothness", smoothness, 0)
    if not 0 < number("The discount", discount) < 1:
        raise LumenError(f"The discount must lie between 0 and 1, not {discount}.")
    source = as_surrogate(model)
    diagnoser, model = (source, source.model) if isinstance(source, Diagnoser) else (None, source)
    task = modelled_part(task, model)
    import_extra("stable_baselines3", "rl")
    from lumen_id.control._rl._agents import check_device, learn

    check_device(device)
    policy = Policy(
        actor=Actor((), "tanh", False),
        design=design,
        task=task,
        sensors=model.ports.outputs,
        dt=model.ports.dt,
        model=model,
        diagnoser=diagnoser,
    )
    surrogate = policy.tracked_model or model
    scenario = SurrogateScenario(surrogate, task, randomisation, diagnosed=bool(diagnoser and design.context))
    rewards: list[float] = []
    curve: list[float] = []

    def report(progress: float, mean_reward: float) -> None:
        scenario.progress = progress if curriculum else 1.0
        rewards.append(mean_reward)
        if progress * _REPORTS >= len(curve) + 1 and len(curve) < _REPORTS:
            curve.append(float(np.mean(rewards)))
            log.info(f"{progress:4.0%} of {steps:,} steps: mean reward {curve[-1]:.3f}")
            rewards.clear()

    with threadpool_limits(1):  # the networks are too small to gain from threads
        if gains is None:
            gains = tune_pi(model, replace(scenario, randomisation=replace(randomisation, faults=0.0)))
        policy = replace(policy, gains=gains)
        size = int(np.clip(steps // 4000, 4, ALGORITHMS[algorithm][1]))
        # The policy sees neither a fault's name nor the diagnoser's own capability, and both take time.
        lean = replace(policy, diagnoser=diagnoser and replace(diagnoser, examples=None, capability=None))
        monitor = partial(make_monitor, lean) if design.context else None
        scenario.progress = 0.0 if curriculum else 1.0
        batch = TrainingBatch(
            scenario, size, policy.interface, monitor, reward=reward, smoothness=smoothness, seed=seed
        )
        actor = learn(batch, algorithm, steps, discount=discount, seed=seed, device=device, report=report)
        if not all(np.isfinite(layer).all() for layer in actor.layers):
            raise LumenError("Training diverged. Check that the model is stable over the commands' ranges.")
        summary: dict[str, Any] = {
            "algorithm": algorithm,
            "steps": batch.steps,
            "seed": seed,
            "randomisation": asdict(randomisation),
            "curriculum": curriculum,
            "mean_rewards": curve,
        }
        policy, scenario.progress = replace(policy, actor=actor), 1.0
        episodes = _rehearse(policy, batch, min(_COVERED, steps // 4))
        errors = 100 * np.vstack(episodes)[:, -len(task.tracked) :].mean(axis=0)
        summary["errors"] = dict(zip(task.tracked, errors.tolist(), strict=True))
        return replace(policy, capability=_capability(policy, episodes, seed), summary=summary)


def _rehearse(policy: Policy, batch: TrainingBatch, steps: int) -> list[np.ndarray]:
    """The trained policy's episodes as tables: commands, readings, set points and relative errors."""
    observations, rows, count = batch.reset(stagger=False), [], len(policy.task.commands)
    for _ in range(max(steps // batch.size, round(policy.task.duration / policy.dt))):
        rows.append(batch.signals)
        observations = batch.step(policy.actor(observations)).observations
    episodes = [
        episode
        for series in np.swapaxes(rows, 0, 1)
        for episode in np.split(series, np.flatnonzero(series[:, -1] == 0)[1:])
    ]
    # A log pairs each reading with the command that follows it.
    return [np.hstack([table[1:, :count], table[:-1, count:-1]]) for table in episodes if len(table) > 2]


def _capability(policy: Policy, episodes: list[np.ndarray], seed: int) -> Capability:
    """A model states one noise level per sensor, and a real one varies. So up to twice that is allowed."""
    rng, count, noise = stream(seed, "capability"), len(policy.task.commands), policy.sensors.array("noise")
    for table in episodes:
        readings = table[:, count : count + len(noise)]
        readings += rng.uniform(0, np.sqrt(3)) * noise * rng.standard_normal(readings.shape)
    inputs, outputs, references = policy.task.command_names, policy.sensors.names, policy.task.reference_names
    runs = [
        make_run(
            policy.dt * np.arange(len(table)), dict(zip(inputs + outputs + references, table.T, strict=False))
        )
        for table in episodes
    ]
    return fit_capability(runs, inputs=inputs, outputs=outputs, references=references, seed=seed)
