"""This package defines the config's keys, and loads YAML files and overrides into them.

`algorithms` lists each algorithm's config class. Those classes are in the `*_run` modules, extend
`base_run.Config`, and are made of sections such as `policy` and `data`. A key's docstring is its
entry in the user's reference, which `tools/config_reference.py` writes. The entry point is
`load.load_config`.
"""
