# A model of 1.6 million weights that trains in seconds on a CPU. Bring your own data.
tokenizer:
  vocab_size: 4096
pipeline:
  max_target_length: 256
model:
  base_emb_dim: 128
  base_num_decoder_layers: 2
  base_num_query_heads: 4
  head_dim: 32
  base_mlp_dim: 512
  dtype: float32
  remat_policy: none
training:
  steps: 100
  global_batch_size: 8
