"""Running a trained policy, under a supervisor."""
