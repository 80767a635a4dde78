"""Follow a fuel turbine that weakens from firing to firing, and predict when it reaches its limit."""

from lumen_id.control import Fault
from lumen_id.engine import Engine, simulate
from lumen_id.estimators import life
from lumen_id.reports import life_report

FIRINGS, SECONDS, LOSS_PER_FIRING, LIMIT = 10, 30, 0.008, 0.85

# Each firing starts as worn as the last one ended, and wears on. The tracker sees only commands and sensors.
firings = []
for number in range(FIRINGS):
    ageing = [Fault("eta_ft", -LOSS_PER_FIRING * number), Fault("eta_ft", -LOSS_PER_FIRING, ramp=SECONDS)]
    run = simulate(case=2, seed=number, duration=SECONDS, ageing=ageing)[0]
    firings.append(run.assign_attrs(name=f"firing {number + 1}"))

# The engine's own equations serve as the model here. With real logs, use a model from lumen_id.fit.
model = Engine(health=["eta_ft", "eta_ot", "wall_heat"])
result = life(model, firings, limits={"eta_ft": LIMIT})

low, high = result.remaining.interval(0.9)
truth = ((1 - LIMIT) / LOSS_PER_FIRING - FIRINGS) * SECONDS
print(f"Remaining: {result.remaining.median:.0f} s, between {low:.0f} and {high:.0f} s. True: {truth:.0f} s.")
print(f"Risk over the next eight firings: {result.remaining.probability_within(8 * SECONDS):.0%}")
life_report(result, "life.html")
