"""This package plays an OpenEnv server as an environment class, with no OpenEnv package."""
