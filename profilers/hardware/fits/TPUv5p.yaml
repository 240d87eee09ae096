# `kernels` is written by benchmarks/kernels.py --fit. docs/roofline.md explains the parameters.
name: TPUv5p
family: tpu
chips: [TPUv5p]
relatives: [TPUv6e, Ironwood]
generation: TPUv5
dense_ragged_dot: true
kernels:
  attention:
    launch_s: 1.0e-06
    memory: 0.8
    knee: 1.34
    softmax: 1.07
    copies: 8.74
    step_s: 9.78e-08
    phases: {backward: 1.23}
    error: 0.051
    rows: 36
    sources: ['tokamax:pallas_mosaic', 'tokamax:pallas_mosaic+residuals']
  pallas:
    launch_s: 1.0e-06
    matmul: 0.925
    vector: 0.949
    memory: 0.8
    knee: 3.0
    ramp: 66.5
    group_rows: 142.0
    load_rows: 128.0
    step_s: 9.78e-08
    transcendental: 4.76
    phases: {weight_gradient: 1.18}
    error: 0.043
    rows: 53
    sources: ['tokamax:pallas_mosaic']
  grouped_gemm:
    launch_s: 1.0e-06
    matmul: 0.69
    memory: 0.8
    knee: 3.0
    ramp: 414.0
    group_rows: 331.0
    error: 0.084
    rows: 13
    sources: ['tokamax:xla']
