"""The race between detectors: cross-fitting, the limits of their charts, and the faults that each would find."""
