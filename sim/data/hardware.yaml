# The built-in hardware catalogue.
gpus:
  h100-sxm:
    source: NVIDIA H100 datasheet
    architecture: sm90
    memory: 81559MiB
    context: 520MiB
    memory_rate: 3000GB/s
    multiprocessors: 132
    channel_rate: 45GB/s
    interconnect: nvswitch
    link_rate: 370GB/s
    link_latency: 0.8us
    pcie_rate: 52GB/s
  h200: { like: h100-sxm, source: NVIDIA H200 datasheet, memory: 143771MiB, memory_rate: 4200GB/s }
  a100-sxm-80gb:
    source: NVIDIA A100 datasheet
    architecture: sm80
    memory: 80GiB
    context: 420MiB
    memory_rate: 1750GB/s
    multiprocessors: 108
    channel_rate: 30GB/s
    interconnect: nvswitch
    link_rate: 236GB/s
    link_latency: 0.9us
    pcie_rate: 24GB/s
networks:
  infiniband: { source: x, latency: 3.5us, efficiency: 0.98, speed: 400Gb/s, gpudirect: true }
