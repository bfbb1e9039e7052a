# The shape of Llama 3 8B on one machine with eight GPUs; two million tokens a step.
tokenizer:
  vocab_size: 131072
  max_corpus_chars: 500_000_000
pipeline:
  max_target_length: 8192
model:
  base_emb_dim: 4096
  base_num_decoder_layers: 32
  base_num_query_heads: 32
  base_num_kv_heads: 8
  base_mlp_dim: 14336
  rope_max_timescale: 500_000
training:
  global_batch_size: 256
compute:
  accelerator_type: h100-8
