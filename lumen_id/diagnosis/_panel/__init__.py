"""The panel of detectors: where the healthy data were, control charts on the residuals, and what they show."""
