from tpu_jobs.model.architecture import Architecture

SHAPE = Architecture(
    vocab_size=512,
    base_emb_dim=32,
    base_num_decoder_layers=2,
    base_num_query_heads=4,
    base_num_kv_heads=2,
    head_dim=8,
    base_mlp_dim=48,
    logits_via_embedding=False,
    rope_max_timescale=10_000,
    normalization_layer_epsilon=1e-5,
)
