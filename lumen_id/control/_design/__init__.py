"""From logs and a task file to a tuned controller and its file."""
