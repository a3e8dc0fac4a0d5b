"""Each private name that `lit_ft._compat` relies on, so that a library that moves one fails here by name."""

import ast
import inspect
import sys
from importlib.metadata import packages_distributions, requires
from operator import attrgetter

import pytest
import torch
from lightning import Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from packaging.requirements import Requirement

from lit_ft._compat import datasets, transformers
from lit_ft._compat.torch import copy_without_hooks, has_hooks, persistent_buffers, write_count
from tests import tiny
from tests.test_design import imports, sources


def names(make, text):
    """Return a case for each of the attribute paths in `text`, on the object that `make` returns."""
    return [pytest.param(make, name, id=name) for name in text.split()]


def trainer():
    return Trainer(accelerator="cpu", logger=False)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        *names(trainer, "_default_root_dir _val_check_time_interval _callback_connector._pending_litmodels_tip"),
        *names(
            lambda: trainer()._checkpoint_connector, "_parse_ckpt_path _ckpt_path _loaded_checkpoint dump_checkpoint"
        ),
        *names(
            lambda: trainer()._accelerator_connector, "_strategy_flag _check_and_init_precision _lazy_init_strategy"
        ),
        *names(lambda: trainer().fit_loop, "_data_fetcher epoch_loop._batches_that_stepped"),
        *names(lambda: trainer().fit_loop.epoch_loop, "_accumulated_batches_reached _num_ready_batches_reached"),
        *names(lambda: trainer().fit_loop.epoch_loop, "_should_check_val_fx _broadcast_sigterm_tensor"),
        *names(lambda: trainer().fit_loop.epoch_loop, "automatic_optimization._make_closure"),
        *names(WeightAveraging, "_average_model _device _kwargs _swap_models _copy_average_to_current"),
        *names(WeightAveraging, "_latest_update_step _latest_update_epoch"),
        *names(lambda: StochasticWeightAveraging(0.1), "_swa_epoch_start _swa_lrs _device _avg_fn"),
        *names(lambda: StochasticWeightAveraging(0.1), "_annealing_epochs _annealing_strategy"),
        *names(DDPStrategy, "_start_method _ddp_kwargs _launcher"),
        *names(ModelParallelStrategy, "_tensor_parallel_size _data_parallel_size _get_process_group_backend"),
        *names(lambda: FSDPStrategy, "_registered_strategies"),
        *names(lambda: DeepSpeedStrategy, "_init_config_if_needed _format_config _set_node_environment_variables"),
        *names(lambda: DeepSpeedStrategy, "_initialize_deepspeed_inference"),
        *names(lambda: torch, "distributed.distributed_c10d._get_default_store"),
        *names(lambda: torch.distributed.Reducer, "_rebuild_buckets _push_all_rebuilt_params _reset_state"),
        *names(torch.nn.Module, "_backward_hooks"),
    ],
)
def test_a_name_is_where_it_was(make, name):
    attrgetter(name)(make())


def test_torchs_hooks_buffers_and_versions():
    layer = torch.nn.Sequential(torch.nn.BatchNorm1d(2))
    layer.register_buffer("scratch", torch.zeros(1), persistent=False)
    layer[0].register_forward_hook(lambda *_: 1 / 0)
    assert has_hooks(layer[0]) and copy_without_hooks(layer)(torch.ones(3, 2)).shape == (3, 2)
    assert {*persistent_buffers(layer), *dict(layer.named_parameters())} == set(layer.state_dict())
    assert write_count(layer.scratch) + 1 == write_count(layer.scratch.add_(1))


def test_transformers_names():
    model = tiny.model("mixtral")
    assert getattr(model.config, transformers.ATTENTION_IMPLEMENTATION) == "sdpa"
    model(input_ids=torch.tensor([[1, 2]]))
    assert getattr(model.model, transformers.HOOKS_INSTALLED)
    assert transformers.can_replace_attention(model)
    assert transformers.generation_config(model, {"max_new_tokens": 3}).max_new_tokens == 3
    assert "_keep_in_fp32_modules_strict" in dir(model)
    assert "_keys_to_ignore_on_load_unexpected" in dir(model)


def test_a_data_set_has_a_fingerprint():
    from_list = pytest.importorskip("datasets").Dataset.from_list
    assert datasets.fingerprint(from_list([{"a": 1}])) not in (None, datasets.fingerprint(from_list([{"a": 2}])))


def test_deepspeeds_partitions():
    zero = pytest.importorskip("deepspeed.runtime.zero")
    from deepspeed.runtime.zero import partition_parameters, stage3, stage_1_and_2

    for module, text in {
        partition_parameters: "ds_id ds_shape ds_tensor ds_numel",
        stage3: "fp32_partitioned_groups_flat grad_position get_param_id",
        stage_1_and_2: "single_partition_of_fp32_groups _hp_mapping",
    }.items():
        assert [name for name in text.split() if name not in inspect.getsource(module)] == [], zero


def test_no_other_package_uses_a_private_name():
    """An attribute with a leading underscore may be read from `self`, or from an object of a class in the same file."""
    offences = set()
    for path, tree in sources():
        if path.parts[0] == "_compat":
            continue
        uses = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        allowed = {node.attr for node in uses if ast.unparse(node.value) in ("self", "cls", "super()")}
        allowed |= {"_asdict", "_fields", "_replace", "_exit"}  # public names of NamedTuple and os
        private = {node.attr for node in uses if node.attr.startswith("_") and not node.attr.endswith("__")}
        offences |= {(str(path), name) for name in private - allowed}

    for package, name in imports():
        if package != "_compat" and "._" in name.replace("lit_ft._compat", ""):
            offences.add((package, name))
    assert not offences


def test_everything_that_is_imported_is_declared():
    def normal(name):
        return name.lower().replace("_", "-")

    declared = {normal(Requirement(line).name) for line in requires("lit-ft")}
    imported = {name.partition(".")[0] for _, name in imports()} - {"lit_ft", *sys.stdlib_module_names}
    providers = packages_distributions()
    undeclared = {name for name in imported if declared.isdisjoint(map(normal, providers.get(name, [name])))}
    assert undeclared == set()
