# accelerate launch --config_file configs/launch/one_gpu.yaml -m trainkit.run recipe=shapes
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
gpu_ids: "0"
mixed_precision: "no" # or set precision= on the command line
