"""This package runs a user's agent, in a new process for each episode.

The agent's file is imported once, in a parent process that runs no episode. For each episode the
parent forks a keeper, and the keeper forks the process that calls the agent:

    scorer ─ keeper ─ parent ┬ keeper ─ episode ─ the agent's programs
                             └ keeper ─ episode

`runner.py` is the scorer's side of that, `forking.py` is the parent's, and `function.py` loads and
calls the agent.
"""
