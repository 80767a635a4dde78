"""What a diagnoser holds, and its file."""
