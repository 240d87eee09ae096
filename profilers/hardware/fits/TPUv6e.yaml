# `kernels` is written by benchmarks/kernels.py --fit. docs/roofline.md explains the parameters.
name: TPUv6e
family: tpu
chips: [TPUv6e]
relatives: [Ironwood, TPUv5p]
generation: TPUv6e
kernels:
  fusion:
    launch_s: 1.0e-06
    matmul: 0.899
    vector: 0.949
    memory: 0.8
    knee: 3.0
    transcendental: 4.76
    epilogue: 0.238
    tile: 1690.0
    packing: 2.31
    error: 0.06
    rows: 26
    sources: [JAXBench, 'tokamax:linear_softmax_cross_entropy_loss']
  convolution:
    launch_s: 1.0e-06
    matmul: 0.899
    vector: 0.949
    memory: 0.8
    knee: 3.0
    transcendental: 4.76
    epilogue: 0.238
    tile: 1690.0
    packing: 2.31
    error: 0.183
    rows: 4
    sources: [JAXBench]
  attention:
    launch_s: 1.0e-06
    memory: 0.8
    knee: 1.53
    softmax: 2.47
    copies: 8.46
    step_s: 8.92e-08
    phases: {backward: 1.23}
    error: 0.041
    rows: 32
    sources: ['tokamax:pallas_mosaic', 'tokamax:pallas_mosaic+residuals']
