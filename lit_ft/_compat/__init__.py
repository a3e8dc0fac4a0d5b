"""Every use of another library's private names, and every patch of another library.

`tests/_compat` fails by name when a library moves a private name, and when a file of this package is missing below.
A patch is an assignment to another library's classes, modules or registries, or a change of an object's class.
Overriding one instance's attributes for the length of a block (`common/overrides.py`) is not one.

Patches that stay until the process ends:

- `lightning/trainer.py` wraps `Trainer.__init__` when it is imported, to note which arguments were given. A `Trainer`
  can't tell its defaults from equal choices.
- `lightning/strategies.py` adds `hsdp`, `fsdp_offload` and `deepspeed_stage_1_offload` to Lightning's
  `StrategyRegistry`, and takes `fsdp` out of the names that need a GPU, when `lit_ft.parallel` is imported. A `Trainer`
  resolves a strategy's name before it sees a model.
- `transformers.py` adds lit-ft's attention and mask functions to transformers' two registries, under a name of their
  own, when `lit_ft.compute.attention` is imported. That is how a model is given another attention function.
- `bitsandbytes.py` puts a finder into `sys.meta_path` before anything may import bitsandbytes. For the length of that
  import, it hides the `kernels` package and silences one logger. Otherwise the import would fetch code from the Hub
  and run it.

Patches that stay as long as a trainer does:

- `lightning/strategies.py` changes the class of a trainer's `DeepSpeedStrategy` or `ModelParallelStrategy` to lit-ft's
  subclass, and replaces the strategy that the name `fsdp` gave with FSDP2, when the trainer first runs a lit-ft model.
  Lightning's own would not give the result of one process. The strategy's processes outlast the run.

Patches that are undone:

- `lightning/trainer.py` changes the class of a trainer's checkpoint connector, from when a module is attached until
  `ckpt_path` has been noted. Lightning resolves that path before it calls any hook.
- `lightning/loop.py` changes the class of a trainer's epoch loop for the length of a run. Lightning has no hook
  between two optimizer steps, at which a run can be saved or rolled back.
- `lightning/closures.py` replaces the function by which a trainer's loop makes each micro-batch's closure, for the
  length of a run on one device. No public hook surrounds both the forward and the backward pass, which a step that
  has run out of memory must repeat.
- `lightning/tuner.py` replaces the functions `_lr_find` and `_scale_batch_size` for the length of a run that has one
  of the `Tuner`'s callbacks. Lightning's would restore the run from a checkpoint of their own.
- `transformers.py` replaces `set_param_for_module`, `_materialize_copy` and `caching_allocator_warmup`, and sets
  `HF_DEACTIVATE_ASYNC_LOAD`, while a model is loaded quantized, sharded or lazily. Each tensor can then be placed
  as soon as it is read, and the whole model is never in memory.
- `bitsandbytes.py` replaces peft's checks for bitsandbytes while an adapter is added, unless it has been imported
  already. peft would take seconds to import it, only to look for its layers.
- `torch.py` replaces the Newton-Schulz iteration of `torch.optim.Muon` for each step on a device that emulates bf16,
  where fp32 is several times faster. It also raises dynamo's `recompile_limit` for each call of FlexAttention, since
  all kinds of layer count against one function's limit.

`datasets.py` and `deepspeed.py` only use private names, and `lightning/averaging.py` uses those of two callbacks.
`patching.py` has the context managers that undo a patch.
"""
