"""A physical stand-in for the LUMEN engine: its seven test cases and its test campaigns. Beside it is a
gas-generator engine, with whole firings and a start-up to control.

Importing this package registers ``lumen_id/Case1-v0`` to ``lumen_id/Case7-v0``, and ``lumen_id/StartUp-v0``,
with Gymnasium.
"""

import gymnasium
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

for _case in range(1, 8):
    gymnasium.register(
        f"lumen_id/Case{_case}-v0",
        entry_point="lumen_id.engine:make_env",
        vector_entry_point="lumen_id.engine:make_vector_env",
        kwargs={"case": _case},
    )
gymnasium.register(
    "lumen_id/StartUp-v0",
    entry_point="lumen_id.engine:make_start_up_env",
    vector_entry_point="lumen_id.engine:make_start_up_vector_env",
)
