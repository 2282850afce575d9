# Two connected CPU processes. Accelerate's MULTI_CPU type starts only one without MPI, so this borrows the
# MULTI_GPU launcher and hides every GPU; Lockstep then joins the processes over gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_processes: 2
num_machines: 1
machine_rank: 0
main_process_ip: 127.0.0.1
main_process_port: 29500
use_cpu: false
mixed_precision: "no"  # leaves the choice to Lockstep's --mixed-precision
