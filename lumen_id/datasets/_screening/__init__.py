"""Which samples of a run count: burns, idling, dead sensors and glitches."""
