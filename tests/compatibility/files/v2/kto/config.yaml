# lit-ft 0.1.0
seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: 32-true
  logger: false
  callbacks:
  - class_path: lit_ft.Checkpoints
    init_args:
      every_minutes: 5.0
      every_steps: 1
      keep: 9
      monitor: null
      mode: min
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 2
  gradient_clip_val: 1.0
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: kto
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lit_ft.CausalLM
  init_args:
    pretrained: base
    lora:
      r: 2
      alpha: null
      dropout: 0.0
      target_modules: null
      use_rslora: false
      use_dora: false
      modules_to_save: null
      args: {}
      experts: null
    quantize: null
    freeze_layers: null
    freeze: null
    packing: auto
    optim:
      name: adamw
      lr: 0.01
      weight_decay: 0.0
      args:
        eps: 0.0001
      schedule: linear
      schedule_args: {}
      warmup: 1
      lora_plus: null
      groups: []
      in_backward: false
    generation:
      max_new_tokens: 2
    objective:
      class_path: lit_ft.KTO
      init_args:
        beta: 0.1
        desirable_weight: 1.0
        undesirable_weight: 1.0
    loss: null
    label_smoothing: 0.0
    metrics: null
    pass_tokens: null
    activation_checkpointing: auto
    activation_offload: false
    sequence_parallel: 1
    tokenizer: null
    special_tokens: null
    chat_template: null
    chat_template_kwargs: null
    config: null
    revision: null
    trust_remote_code: false
    allow_pickle: false
data:
  class_path: lit_ft.FineTuneData
  init_args:
    train: unpaired.jsonl
    val: null
    test: null
    predict: null
    columns: null
    batch_size: 2
    eval_batch_size: null
    max_length: null
    shuffle: true
    weights: null
    val_split: 2
    eval_size: null
    replay: null
    replay_share: null
    replay_memory: 1000
    replay_source: examples
    long_rows: cut
    bad_rows: error
    raw_prompts: false
    documents: lines
    streaming: false
    seed: null
    num_workers: 0
    cache_dir: null
    train_collator: null
    eval_collator: null
    test_collator: null
drift: false
