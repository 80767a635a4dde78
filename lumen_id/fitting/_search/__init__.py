"""What every search shares: candidates and their score, training within a budget, and the report."""
