"""This package reads rows from each kind of file, and finds the data files of a folder."""
