compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
rdzv_backend: static
same_network: true
mixed_precision: "no"
