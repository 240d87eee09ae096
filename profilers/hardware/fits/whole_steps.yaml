# Written by benchmarks/published.py. A generation with no chips listed takes its family's values.
Ampere:
  sustained_rate: 0.923
  contention: 0.3
  chips: [A100_SXM_40GB]
  error: 0.177
Blackwell:
  sustained_rate: 0.763
  contention: 0.3
  chips: [B200_180GB]
  error: 0.177
CDNA: {sustained_rate: 0.853, contention: 0.3}
Hopper:
  sustained_rate: 0.857
  contention: 0.3
  chips: [H100_SXM_80GB]
  error: 0.177
Ironwood:
  sustained_rate: 1.0
  contention: 0.61
  chips: [Ironwood_chiplet]
  error: 0.111
TPUv3:
  sustained_rate: 1.0
  contention: 0.69
  chips: [TPUv3]
  error: 0.111
TPUv5:
  sustained_rate: 1.0
  contention: 0.6
  chips: [TPUv5p]
  error: 0.111
TPUv5e:
  sustained_rate: 0.988
  contention: 0.7
  chips: [TPUv5e]
  error: 0.111
TPUv6e:
  sustained_rate: 0.963
  contention: 0.97
  chips: [TPUv6e]
  error: 0.111
Volta: {sustained_rate: 0.853, contention: 0.3}
