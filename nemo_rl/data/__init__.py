"""This private package turns data files and hub data sets into tokenized prompts and examples.

`formats` reads raw rows from files. `sources` checks them, caches them and decides their order.
`chat` and `images` render them as tokens, for `prompts` (GRPO), `sft` and `preferences` (DPO).

Throughout, a row is one record of a data set, and a source is one entry of `data.train` or
`data.validation`. A named set is a built-in data set, such as GSM8K, that `dataset_name` selects.
The expected columns are those that a source reads if its rows have them: its input and output
columns, and built-in ones such as `messages`. A parameter named `where` labels a row in error
messages, as in "train.jsonl, line 3". Format 1 is an older checkpoint format, from which a run can
still resume.
"""
