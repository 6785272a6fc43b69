"""This package runs each recipe from a script, and checks the metrics that it logged."""
