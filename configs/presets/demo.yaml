# The tiny model on the help topics and docstrings that every Python ships.
preset: tiny
data:
  dataset_path: builtin:python
tokenizer:
  vocab_size: 2048
training:
  steps: 200
  eval_interval: 100
  sample_prompt: Return the
