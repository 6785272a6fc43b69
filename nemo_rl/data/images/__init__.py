"""This package finds the images of a row, and turns them into image tokens and pixels."""
