"""This package serves the policy to agents, as OpenAI's chat completions API.

`server.py` finds a call's `Session` by its key. The session reads the call with `requests.py`, asks
its episode for the reply, and writes the answer with `responses.py`.
"""

MODEL = "policy"
"""The policy has this name. Frameworks would read a provider or a family into its real one."""
