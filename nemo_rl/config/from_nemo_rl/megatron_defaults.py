"""This table has the values of NeMo RL's base files that decide how a Megatron recipe trains.

A recipe holds only what differs from its base file. Ours have no `megatron_cfg`, so these values
fill in what a recipe leaves out. Any other key has its default in `megatron_sections`.
"""

from typing import Any

_FROZEN_ROUTERS = {"freeze_moe_router": True}
_BALANCED_ROUTERS = {
    "moe_router_load_balancing_type": "aux_loss",
    "moe_router_bias_update_rate": 1e-3,
}

BASE_VALUES: dict[tuple[str, str], dict[str, Any]] = {
    ("grpo", "policy"): {
        **_FROZEN_ROUTERS,
        "optimizer": {"lr": 5e-6, "min_lr": 5e-7, "weight_decay": 0.01},
        "scheduler": {"lr_warmup_iters": 13, "lr_warmup_init": 5e-7},
    },
    ("ppo", "policy"): {
        **_FROZEN_ROUTERS,
        "optimizer": {"lr": 1e-6, "min_lr": 1e-7, "weight_decay": 0.1},
        "scheduler": {"lr_warmup_iters": 10, "lr_warmup_init": 1e-7},
    },
    ("ppo", "value"): {
        **_FROZEN_ROUTERS,
        "optimizer": {"lr": 2e-6, "min_lr": 1e-7, "weight_decay": 0.1},
        "scheduler": {"lr_warmup_iters": 10, "lr_warmup_init": 1e-7},
    },
    ("distillation", "policy"): {
        **_FROZEN_ROUTERS,
        "optimizer": {"lr": 2.00001e-5, "min_lr": 2e-5, "weight_decay": 0.01},
        "scheduler": {"lr_warmup_iters": 10, "lr_warmup_init": 2e-6},
    },
    ("sft", "policy"): {
        **_BALANCED_ROUTERS,
        "optimizer": {
            "lr": 5e-6,
            "min_lr": 4.9999e-6,
            "weight_decay": 0.1,
            "adam_beta2": 0.98,
            "adam_eps": 1e-5,
        },
        "scheduler": {"lr_warmup_iters": 50, "lr_warmup_init": 4.9999e-6},
    },
    ("dpo", "policy"): {
        **_BALANCED_ROUTERS,
        "optimizer": {"lr": 5e-6, "min_lr": 5e-6, "weight_decay": 0.1, "adam_beta2": 0.98},
        "scheduler": {"lr_decay_iters": None, "lr_warmup_iters": 1, "lr_warmup_init": 1e-8},
    },
    ("rm", "policy"): {
        "optimizer": {
            "lr": 2e-6,
            "min_lr": 1.9999e-6,
            "weight_decay": 0.1,
            "adam_beta2": 0.98,
            "adam_eps": 1e-5,
        },
        "scheduler": {"lr_warmup_iters": 50, "lr_warmup_init": 1.9999e-6},
    },
}
"""This maps an algorithm and a model's section to values of its `megatron_cfg`."""
