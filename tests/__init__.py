"""This prepares every process that imports a test module, the spawned ranks included."""

import importlib.util

# Test modules import peft, and peft imports Transformer Engine if that is installed.
if importlib.util.find_spec("transformer_engine"):
    from nemo_rl.kernels.te import load_bundled_cudnn

    load_bundled_cudnn()
