"""What every controller shares: its interface, and the screening of its inputs."""
