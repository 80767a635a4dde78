"""From a log in any format to its channels as recorded."""
