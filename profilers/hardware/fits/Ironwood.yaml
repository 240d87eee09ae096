# `kernels` is written by benchmarks/kernels.py --fit. docs/roofline.md explains the parameters.
name: Ironwood
family: tpu
chips: [Ironwood_chiplet, Ironwood]
relatives: [TPUv6e, TPUv5p]
generation: Ironwood
kernels:
  fusion:
    launch_s: 1.0e-06
    matmul: 0.765
    vector: 0.949
    memory: 0.8
    knee: 3.0
    transcendental: 4.76
    epilogue: 0.238
    tile: 1740.0
    error: 0.042
    rows: 47
    sources: ['tokamax:linear_softmax_cross_entropy_loss', 'tokamax:linear_softmax_cross_entropy_loss_vjp']
  attention:
    launch_s: 1.0e-06
    memory: 0.8
    knee: 1.0
    softmax: 1.26
    copies: 13.4
    step_s: 1.98e-07
    phases: {backward: 1.23}
    error: 0.077
    rows: 54
    sources: ['tokamax:pallas_mosaic', 'tokamax:pallas_mosaic+residuals']
  pallas:
    launch_s: 1.0e-06
    matmul: 0.718
    vector: 0.949
    memory: 0.8
    knee: 3.0
    ramp: 330.0
    group_rows: 328.0
    step_s: 1.98e-07
    transcendental: 4.76
    phases: {weight_gradient: 1.3}
    error: 0.095
    rows: 53
    sources: ['tokamax:pallas_mosaic']
  grouped_gemm:
    launch_s: 1.0e-06
    matmul: 0.765
    memory: 0.8
    knee: 3.0
    ramp: 1270.0
    group_rows: 496.0
    phases: {weight_gradient: 3.05}
    error: 0.129
    rows: 53
    sources: ['tokamax:xla']
