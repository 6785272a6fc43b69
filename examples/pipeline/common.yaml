# The three stages of the pipeline share these settings. docs/guides/pipeline.md has the commands.

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  max_total_sequence_length: 64
  train_micro_batch_size: 8
  logprob_batch_size: 16
  precision: auto
  optimizer:
    kwargs:
      lr: 1.0e-5

data:
  train:
    data_path: examples/pipeline/train.csv  # No pair of numbers is in both files.
  validation:
    data_path: examples/pipeline/test.csv
  default:
    system_prompt_file: examples/prompts/brief.txt
