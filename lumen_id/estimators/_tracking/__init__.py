"""The filter over recorded runs: health tracking, and the tuning of its noise levels."""
