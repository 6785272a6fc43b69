"""This package post-trains language models with reinforcement learning and supervised learning.

The public Python surface is `nemo_rl.cli.main`, `nemo_rl.api`, and the names that
`nemo_rl.environments` exports. Every other module is private and may change in any release.
"""

import logging

# torch 2.14 logs deprecations in torchao 0.18 as transformers imports it. No user can act on them.
logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
