self-hosted-runner:
  labels: [cuda, rocm, npu]
