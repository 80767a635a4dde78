"""jax-sysid and SIPPY on the outside engine. This runs in the peers' own environment, without lumen_id.

It reads an ``.npz`` of standardised runs from which the dead times are already removed, and prints JSON.
"""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Simulator = Callable[[np.ndarray], np.ndarray]
LEAD = 1500  # samples of constant input that bring a model to rest


def sippy(inputs: np.ndarray, outputs: np.ndarray) -> Simulator:
    from sippy_unipi import functionsetSIM, system_identification

    found = system_identification(
        np.concatenate(outputs).T, np.concatenate(inputs).T, "N4SID", SS_fixed_order=6
    )
    return lambda u: functionsetSIM.SS_lsim_process_form(found.A, found.B, found.C, found.D, u.T)[1].T


def jax_sysid(state_units: int, output_units: int, inputs: np.ndarray, outputs: np.ndarray) -> Simulator:
    import jax

    jax.config.update("jax_enable_x64", True)
    from jax_sysid.models import Model

    n, m, p, random = 6, inputs.shape[2], outputs.shape[2], np.random.default_rng(0)

    def equation(x: Any, u: Any, weights: list[Any]) -> Any:
        z = jax.numpy.concatenate([x, u, np.ones(1)])
        return weights[0] @ z + weights[1] @ jax.numpy.tanh(weights[2] @ z)

    width = n + m + 1
    shapes = [
        (n, width),
        (n, state_units),
        (state_units, width),
        (p, width),
        (p, output_units),
        (output_units, width),
    ]
    start = [
        scale * random.normal(size=shape)
        for scale, shape in zip((0.05, 0.01, 0.3, 0.1, 0.1, 0.3), shapes, strict=True)
    ]
    start[0][:, :n] = np.diag(np.linspace(0.5, 0.97, n))
    if not state_units:
        del start[1:3]

    def state(x: Any, u: Any, weights: list[Any]) -> Any:
        return equation(
            x, u, weights if state_units else [weights[0], np.zeros((n, 1)), np.zeros((1, width))]
        )

    model = Model(n, p, m, state_fcn=state, output_fcn=lambda x, u, weights: equation(x, u, weights[-3:]))
    model.init(params=start)
    model.loss(rho_x0=1e-6, rho_th=1e-6)
    model.optimization(adam_epochs=1000, lbfgs_epochs=2000, iprint=-1)
    model.fit(list(outputs), list(inputs))
    return lambda u: np.asarray(model.predict(np.zeros(n), u)[0])


def main() -> None:
    stored, results, compiling = np.load(sys.argv[1]), {}, []
    peers = {
        "SIPPY N4SID, order 6": sippy,
        "jax-sysid Wiener, 6 states, 10 units": partial(jax_sysid, 0, 10),
        "jax-sysid neural, 6 states, 8 + 6 units": partial(jax_sysid, 8, 6),
    }

    def note(event: str, seconds: float, **_: object) -> None:
        """Keep the outermost spans of tracing, lowering and compiling. An inner one ends first."""
        if event.startswith("/jax/core/compile/"):
            start = time.perf_counter() - seconds
            compiling[:] = [*(span for span in compiling if span[0] < start), (start, seconds)]

    with contextlib.redirect_stdout(sys.stderr):
        import jax.monitoring
        import jax_sysid as _  # noqa: F401 (imports are not timed)
        import sippy_unipi  # noqa: F401

        jax.monitoring.register_event_duration_secs_listener(note)
        for name, peer in peers.items():
            compiling.clear()
            start = time.perf_counter()
            simulate = peer(stored["inputs"], stored["outputs"])
            seconds = time.perf_counter() - start - sum(span[1] for span in compiling)
            runs = [simulate(np.pad(u, ((LEAD, 0), (0, 0)), "edge"))[LEAD:].tolist() for u in stored["tests"]]
            results[name] = {"seconds": seconds, "outputs": runs}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
