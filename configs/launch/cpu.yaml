# accelerate launch --config_file configs/launch/cpu.yaml -m trainkit.run recipe=shapes
# Accelerate's MULTI_CPU starts a single process without MPI. Its MULTI_GPU launcher starts them all,
# and trainkit joins them over gloo when it sees no GPU. If there is one, set device=cpu.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
