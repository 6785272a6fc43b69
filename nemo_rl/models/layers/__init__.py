"""This private package has layers that take a packed row, for the families that need them."""
