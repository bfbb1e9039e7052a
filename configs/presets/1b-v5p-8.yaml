# About 1.1 billion weights on one v5p host; half a million tokens a step.
model:
  base_emb_dim: 2048
  base_num_decoder_layers: 16
  base_num_query_heads: 16
  base_num_kv_heads: 8
  base_mlp_dim: 8192
  remat_policy: auto
training:
  global_batch_size: 256
compute:
  accelerator_type: v5p-8
