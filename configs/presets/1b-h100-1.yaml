# About 1.1 billion weights on one GPU; half a million tokens a step. It trains on whichever card the machine has.
model:
  base_emb_dim: 2048
  base_num_decoder_layers: 16
  base_num_query_heads: 16
  base_num_kv_heads: 8
  base_mlp_dim: 8192
training:
  global_batch_size: 256
compute:
  accelerator_type: h100-1
