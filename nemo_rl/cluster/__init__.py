"""This package starts actors, on Ray or in this process, and lets the controller call them."""
