"""The review of whole firings: metrics, findings and a verdict for each, and trends over a campaign."""
