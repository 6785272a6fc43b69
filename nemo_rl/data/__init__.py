"""This private package turns data files and hub data sets into tokenized prompts and examples.

`formats` reads raw rows from files. `sources` checks them, caches them and decides their order.
`chat` and `images` render them as tokens, for `prompts` (GRPO) and `sft`.

Throughout, a row is one record of a data set, and a source is one entry of `data.train` or
`data.validation`. A parameter named `where` labels a row in error messages, as "train.jsonl, line
3".
"""
