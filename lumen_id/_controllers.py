"""The controllers that have a name. `evaluate` and the commands follow this table.

Each row is the ``module:name`` of a class or function that makes a controller from a `Briefing`. Nothing is
imported here, so that ``--help`` stays instant.
"""

ORACLE = "oracle-mpc"  # it alone is given the plant, and so has no row
CONTROLLERS = {
    "pi": "lumen_id.control._briefing:pi",
    "mpc": "lumen_id.control._briefing:mpc",
    "adaptive-mpc": "lumen_id.control._briefing:adaptive_mpc",
    "scenario-mpc": "lumen_id.control._briefing:scenario_mpc",
}
