# accelerate launch --config_file configs/launch/multi_gpu.yaml --num_processes 8 -m trainkit.run recipe=shapes
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
gpu_ids: all
mixed_precision: "no" # or set precision= on the command line
