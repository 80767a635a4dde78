"""Channel maps: applying one, and drafting one."""
