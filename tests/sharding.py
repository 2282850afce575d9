"""Accelerate turns FSDP on only for accelerators. These make it shard over CPU processes too."""

ENVIRONMENT = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"}

PRELUDE = """
import accelerate
create = accelerate.Accelerator.__init__
def forced(self, *arguments, **options):
    create(self, *arguments, **options)
    self.state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
    self.state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin()
accelerate.Accelerator.__init__ = forced
"""
