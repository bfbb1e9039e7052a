# About 150 million weights on one v5e host; half a million tokens a step.
model:
  base_emb_dim: 1024
  base_num_decoder_layers: 10
  base_num_query_heads: 8
  base_num_kv_heads: 4
  base_mlp_dim: 2816
  logits_via_embedding: true
  remat_policy: auto
training:
  global_batch_size: 256
compute:
  accelerator_type: v5litepod-8
