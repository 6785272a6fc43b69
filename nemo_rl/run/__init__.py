"""This package checks, starts, saves, resumes and restarts a run of any algorithm."""
