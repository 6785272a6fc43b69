"""This package runs a taskset of the `verifiers` library, in the Python that it is installed in.

`program.py` is the only file that runs there. `rows.py` has it list the tasks, and `agent.py` has
it play them.
"""
