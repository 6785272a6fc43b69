"""This package is `nemo-rl report`, which turns log folders into one self-contained HTML page."""
