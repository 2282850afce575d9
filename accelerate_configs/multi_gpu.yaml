# One process a GPU on one machine. Give the launcher --num_processes for another count.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_processes: 2
num_machines: 1
machine_rank: 0
use_cpu: false
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
