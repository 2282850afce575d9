# One process on the first visible GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
gpu_ids: all
use_cpu: false
num_processes: 1
num_machines: 1
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
