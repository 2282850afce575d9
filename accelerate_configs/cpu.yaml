# One process on the CPU, even where there is a GPU.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
num_machines: 1
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
