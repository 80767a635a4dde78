"""Scoring diagnoses against labels."""
