"""Record another simulator's Gymnasium environment as runs. Here it is Gymnasium's own pendulum."""

import gymnasium

from lumen_id.control import record

runs = record(
    gymnasium.make("Pendulum-v1"),
    episodes=3,
    observations=["cosine", "sine", "speed"],
    actions=["u_torque"],
    units={"speed": "rad/s", "u_torque": "N*m"},
)
runs.save("pendulum.nc")
for name, channel in runs[0].data_vars.items():
    print(f"{name}: {channel.attrs['role']}, {channel.size} samples")
