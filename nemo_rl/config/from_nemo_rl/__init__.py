"""This package reads configs that were written for NeMo RL.

`keys` and `megatron_keys` are tables of the keys that only NeMo RL has, and `rules` looks them up.
`translate` applies them to a resolved config, and has `megatron` rewrite a Megatron recipe.
`special_cases`, `base_files` and `environments` handle what a table cannot, and `notice` reports.
"""
