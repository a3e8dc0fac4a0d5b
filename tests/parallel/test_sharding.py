"""What a strategy's name or config says about its sharding."""

import pytest
from jsonargparse import Namespace

from lit_ft import UsageError
from lit_ft.parallel import Sharding


def config(class_name, **init_args):
    return Namespace(class_path=f"lightning.pytorch.strategies.{class_name}", init_args=Namespace(**init_args))


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("auto", Sharding(stage=0, shards=1, buckets="shared")),
        ("ddp_spawn", Sharding(stage=0, shards=1, buckets="shared")),
        ("ddp_find_unused_parameters_true", Sharding(stage=0, shards=1, buckets="separate")),
        ("fsdp", Sharding(stage=3, shards=8)),
        ("fsdp_offload", Sharding(stage=3, shards=8, offload=True)),
        ("hsdp", Sharding(stage=3, shards=4)),
        ("deepspeed", Sharding(stage=2, shards=8, flat_masters=True)),
        ("deepspeed_stage_1_offload", Sharding(stage=1, shards=8, offload=True, flat_masters=True)),
        (config("DDPStrategy"), Sharding(stage=0, shards=1, buckets="separate")),
        (config("DDPStrategy", gradient_as_bucket_view=True), Sharding(stage=0, shards=1, buckets="shared")),
        (config("ModelParallelStrategy"), Sharding(stage=3, shards=8)),
        (config("FSDP2Strategy", offload=True, within_nodes=True), Sharding(stage=3, shards=4, offload=True)),
        (
            config("DeepSpeedStrategy", config=None, stage=3, offload_optimizer=True),
            Sharding(stage=3, shards=8, offload=True, flat_masters=True),
        ),
    ],
)
def test_a_strategy_on_two_nodes_of_four_devices_has_its_sharding(strategy, expected):
    assert Sharding.from_strategy(strategy, ranks=8, local_ranks=4) == expected


def test_a_deepspeed_config_file_is_refused():
    with pytest.raises(UsageError, match="Name its stage"):
        Sharding.from_strategy(config("DeepSpeedStrategy", config="zero.json"), ranks=8, local_ranks=4)
