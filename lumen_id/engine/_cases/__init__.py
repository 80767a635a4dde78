"""The seven test cases."""
