# A GPT-NeoX model of about 160M parameters, in bf16.
num_layers: 12
hidden_size: 768
num_attention_heads: 12
seq_length: 2048
max_position_embeddings: 2048
pos_emb: rotary
no_weight_tying: true
precision: bfloat16

optimizer:
  type: Adam
  params: {lr: 0.0006, betas: [0.9, 0.95], eps: 1.0e-8}
zero_optimization: {stage: 1}
train_micro_batch_size_per_gpu: 4
gradient_clipping: 1.0
checkpoint_activations: true

train_iters: 20000
lr_decay_style: cosine
warmup: 0.01
checkpoint_factor: 1000
keep_last_n_checkpoints: 4
eval_iters: 10
