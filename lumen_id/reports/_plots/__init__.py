"""Interactive plots: what they show, how it is packed into a page, and the script that draws it."""
