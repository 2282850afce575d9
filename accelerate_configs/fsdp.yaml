# Shards the network, its gradients and its optimizer over the GPUs of one machine, with FSDP2. Lockstep finds the
# blocks to wrap. Give the launcher --num_processes for another count.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
num_processes: 2
num_machines: 1
machine_rank: 0
use_cpu: false
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
