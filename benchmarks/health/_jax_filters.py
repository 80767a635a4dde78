"""A jitted JAX scan and dynamax, as extended Kalman filters. This runs in their own environment.

It reads an ``.npz`` with a network, the filter's matrices and one run, and prints JSON. The state is the
health, the network's state, and then entries that evolve linearly.
"""

import json
import os
import sys
import timeit
from types import SimpleNamespace
from typing import Any

import numpy as np

REPEATS = 25


def filters(stored: SimpleNamespace) -> dict[str, Any]:
    """By name, functions from the commands and the readings to the last state."""
    import jax
    import jax.numpy as jnp
    from dynamax.nonlinear_gaussian_ssm import ParamsNLGSSM, extended_kalman_filter

    p, n = int(stored.p), int(stored.n)
    width, prompt, targets, sources = p + n, stored.prompt, stored.targets, stored.sources
    constant, selection = jnp.asarray(stored.constant), jnp.asarray(stored.selection)

    def network(head: Any, commands: Any) -> Any:
        z = (jnp.concatenate([head[p:], commands, head[:p]]) - stored.z_offset[0]) / stored.z_scale[0]
        s = z @ stored.hidden + stored.hidden_bias[0]
        out = z @ stored.linear + stored.linear_bias[0] + (s * jax.lax.rsqrt(1 + s * s)) @ stored.mixing
        return out * stored.out_scale[0] + stored.out_offset[0]

    def following(x: Any, value: Any) -> Any:
        return (constant @ x).at[targets].set(value[sources])

    def expected(x: Any, value: Any) -> Any:
        return (selection @ x).at[prompt].add(value[n + prompt])

    def step(belief: tuple[Any, Any], row: tuple[Any, Any]) -> tuple[tuple[Any, Any], Any]:
        """It differentiates the network alone, and once."""
        (x, covariance), (commands, readings) = belief, row
        value, slopes = network(x[:width], commands), jax.jacfwd(network)(x[:width], commands)
        observation = selection.at[prompt, :width].set(slopes[n + prompt])
        cross = observation @ covariance
        root = jnp.linalg.cholesky(cross @ observation.T + stored.R)
        both = jnp.column_stack([cross, readings - expected(x, value)])
        whitened = jax.scipy.linalg.solve_triangular(root, both, lower=True)
        change, covariance = (
            whitened[:, :-1].T @ whitened[:, -1],
            covariance - whitened[:, :-1].T @ whitened[:, :-1],
        )
        transition = constant.at[targets, :width].set(slopes[sources])
        ahead = following(x + change, value + slopes @ change[:width])
        return (ahead, transition @ covariance @ transition.T + stored.Q), x + change

    parameters = ParamsNLGSSM(
        stored.x,
        stored.P,
        lambda x, commands: following(x, network(x[:width], commands)),
        stored.Q,
        lambda x, commands: expected(x, network(x[:width], commands)),
        stored.R,
    )

    def scan(commands: Any, readings: Any) -> Any:
        return jax.lax.scan(step, (stored.x, stored.P), (commands, readings))[1][-1]

    def library(commands: Any, readings: Any) -> Any:
        found = extended_kalman_filter(parameters, readings, commands, output_fields=["filtered_means"])
        return found.filtered_means[-1]

    return {"JAX scan, jitted": jax.jit(scan), "dynamax, jitted": jax.jit(library)}


def main() -> None:
    os.environ["JAX_ENABLE_X64"] = "1"
    stored, results = SimpleNamespace(**np.load(sys.argv[1])), {}
    for name, function in filters(stored).items():

        def call(function: Any = function) -> list[float]:
            return function(stored.commands, stored.readings).tolist()

        results[name] = {"state": call(), "seconds": min(timeit.repeat(call, number=1, repeat=REPEATS))}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
