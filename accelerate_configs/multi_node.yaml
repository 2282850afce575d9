# Two machines of eight GPUs. On each, give the launcher --machine_rank and --main_process_ip;
# --num_processes counts the processes of all machines together.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_processes: 16
num_machines: 2
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
