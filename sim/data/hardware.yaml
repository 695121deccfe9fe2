# The built-in hardware catalogue. docs/hardware.md explains the fields.
#
# Capacities, multiprocessors and peak rates are the makers' published specifications. A rate here
# is what collectives achieve: "sweeps" says that it, and the latency, are set from published
# nccl-tests, rccl-tests or oneCCL sweeps (docs/accuracy.md lists them); "derated" that it is a share
# of the peak, like that of a measured relative. `context` is an estimate. docs/accuracy.md says
# which GPUs' kernel figures are measured or fitted; the others' are a relative's, or estimates.
gpus:
  v100-sxm2-16gb:
    source: NVIDIA V100 specification; sweeps
    architecture: sm70
    memory: 16160MiB
    context: 300MiB
    memory_rate: 800GB/s
    flops: 125 TFLOPS
    multiprocessors: 80
    channel_rate: 30GB/s
    interconnect: cube-mesh
    link_rate: 134GB/s
    nvlinks: 6
    mesh_gpus: 4
    link_latency: 0.5us
    pcie_rate: 12GB/s
    vendor_channels: 12
    nvls_channels: 0
  v100-sxm2-32gb: { like: v100-sxm2-16gb, memory: 32510MiB }
  t4: { like: v100-sxm2-16gb, source: NVIDIA T4 specification; derated, architecture: sm75, memory: 15360MiB, memory_rate: 270GB/s, multiprocessors: 40, interconnect: pcie, link_rate: 12GB/s, nvlinks: 0, mesh_gpus: 2, flops: 65 TFLOPS }
  rtx-2080-ti: { like: t4, source: NVIDIA RTX 2080 Ti specification; sweeps, memory: 11GiB, memory_rate: 530GB/s, multiprocessors: 68, link_rate: 45GB/s, nvlinks: 2, vendor_channels: 4, flops: 54 TFLOPS }

  a100-sxm-40gb:
    source: NVIDIA A100 specification; sweeps
    architecture: sm80
    memory: 40GiB
    context: 420MiB
    memory_rate: 1380GB/s
    flops: 312 TFLOPS
    matmul_efficiency: 0.68
    attention_efficiency: 0.6
    attention_backward_efficiency: 0.55
    multiprocessors: 108
    channel_rate: 45GB/s
    interconnect: nvswitch
    link_rate: 232GB/s
    nvlinks: 12
    mesh_gpus: 4
    link_latency: 0.7us
    pcie_rate: 24GB/s
    vendor_channels: 24
    nvls_channels: 0
  a100-sxm-80gb: { like: a100-sxm-40gb, memory: 80GiB, memory_rate: 1780GB/s }
  a100-pcie-40gb: { like: a100-sxm-40gb, interconnect: pcie-switch, mesh_gpus: 2, pcie_rate: 16GB/s }
  a100-pcie-80gb: { like: a100-pcie-40gb, source: NVIDIA A100 specification; derated, memory: 80GiB, memory_rate: 1690GB/s }
  a800: { like: a100-sxm-80gb, source: NVIDIA A800 specification; derated, link_rate: 155GB/s, nvlinks: 8, vendor_channels: 16 }
  rtx-3090: { like: a100-sxm-40gb, source: NVIDIA RTX 3090 specification; derated, architecture: sm86, memory: 24GiB, memory_rate: 830GB/s, multiprocessors: 82, interconnect: pcie, link_rate: 48GB/s, nvlinks: 4, mesh_gpus: 2, pcie_rate: 20GB/s, vendor_channels: 8, flops: 71 TFLOPS }
  a10: { like: rtx-3090, source: NVIDIA A10 specification; derated, memory: 23028MiB, memory_rate: 480GB/s, multiprocessors: 72, nvlinks: 0, flops: 125 TFLOPS }
  a40: { like: rtx-3090, source: NVIDIA A40 specification; derated, memory: 46068MiB, memory_rate: 560GB/s, multiprocessors: 84, flops: 150 TFLOPS }
  rtx-a6000: { like: a40, source: NVIDIA RTX A6000 specification; derated, memory: 49140MiB, memory_rate: 680GB/s, flops: 155 TFLOPS }
  rtx-4090: { like: rtx-3090, source: NVIDIA RTX 4090 specification; sweeps, architecture: sm89, memory: 24564MiB, nvlinks: 0, memory_rate: 900GB/s, multiprocessors: 128, flops: 165 TFLOPS, fp8_speedup: 1.8 }
  l40s: { like: rtx-4090, source: NVIDIA L40S specification; sweeps, memory: 46068MiB, memory_rate: 650GB/s, multiprocessors: 142, flops: 362 TFLOPS, matmul_efficiency: 0.65 }
  l4: { like: l40s, source: NVIDIA L4 specification; derated, memory: 23034MiB, memory_rate: 230GB/s, multiprocessors: 58, flops: 121 TFLOPS }
  l40: { like: l40s, source: NVIDIA L40 specification; derated, flops: 181 TFLOPS }
  rtx-6000-ada: { like: l40s, source: NVIDIA RTX 6000 Ada specification; derated, memory: 49140MiB, memory_rate: 820GB/s, flops: 364 TFLOPS }

  h100-sxm:
    source: NVIDIA H100 specification; sweeps
    architecture: sm90
    memory: 81559MiB
    context: 520MiB
    memory_rate: 3000GB/s
    flops: 989 TFLOPS
    matmul_efficiency: 0.68
    fp8_speedup: 1.81
    attention_efficiency: 0.58
    attention_backward_efficiency: 0.52
    kernel_time: 2.8us
    multiprocessors: 132
    channel_rate: 70GB/s
    interconnect: nvswitch
    link_rate: 362GB/s
    nvlinks: 18
    mesh_gpus: 4
    link_latency: 0.4us
    pcie_rate: 50GB/s
    vendor_channels: 24
    nvls_channels: 16
  h800: { like: h100-sxm, source: NVIDIA H800 specification; sweeps, link_rate: 164GB/s, nvlinks: 8, vendor_channels: 16, nvls_channels: 0 }
  h200: { like: h100-sxm, source: NVIDIA H200 specification; memory measured, memory: 143156MiB, memory_rate: 3950GB/s, streaming_efficiency: 1.1 }
  h20: { like: h100-sxm, source: published H20 specifications; derated, memory: 97871MiB, memory_rate: 3400GB/s, multiprocessors: 78, flops: 148 TFLOPS, matmul_efficiency: 0.9, attention_efficiency: 0.85, attention_backward_efficiency: 0.75 }
  h100-pcie: { like: h100-sxm, source: NVIDIA H100 PCIe specification; derated, memory_rate: 1790GB/s, multiprocessors: 114, interconnect: pcie, link_rate: 241GB/s, nvlinks: 12, mesh_gpus: 2, pcie_rate: 42GB/s, nvls_channels: 0, flops: 756 TFLOPS }
  h100-nvl: { like: h100-pcie, source: NVIDIA H100 NVL specification; derated, memory: 95830MiB, memory_rate: 3400GB/s, multiprocessors: 132, interconnect: nvlink-bridge, flops: 835 TFLOPS }
  h200-nvl: { like: h100-nvl, source: NVIDIA H200 NVL specification; derated, memory: 143156MiB, memory_rate: 3950GB/s, link_rate: 362GB/s, nvlinks: 18 }
  gh200: { like: h100-sxm, source: NVIDIA GH200 specification; sweeps, memory: 97871MiB, memory_rate: 3500GB/s, interconnect: nvlink-mesh, link_rate: 342GB/s }

  b200:
    like: h100-sxm
    source: NVIDIA B200 specification; sweeps
    architecture: sm100
    memory: 183359MiB
    memory_rate: 6500GB/s
    flops: 2250 TFLOPS
    matmul_efficiency: 0.49
    fp8_speedup: 1.96
    fp4_speedup: 3.3
    attention_efficiency: 0.47
    attention_backward_efficiency: 0.41
    multiprocessors: 148
    link_rate: 680GB/s
    link_latency: 1.2us
    vendor_channels: 32
    nvls_channels: 32
  b300: { like: b200, source: NVIDIA B300 specification; derated, memory: 275040MiB, pcie_rate: 100GB/s, fp4_speedup: 3.8, attention_efficiency: 0.59, attention_backward_efficiency: 0.5 }
  gb200: { like: b200, source: NVIDIA GB200 specification; sweeps, memory: 189471MiB, multiprocessors: 152, flops: 2500 TFLOPS, matmul_efficiency: 0.54 }
  gb300: { like: gb200, source: NVIDIA GB300 specification; derated, memory: 284208MiB, pcie_rate: 100GB/s, fp4_speedup: 3.8, attention_efficiency: 0.59, attention_backward_efficiency: 0.5, matmul_efficiency: 0.72 }
  rtx-pro-6000: { like: l40s, source: NVIDIA RTX PRO 6000 Blackwell specification; sweeps, architecture: sm120, memory: 97887MiB, memory_rate: 1500GB/s, multiprocessors: 188, pcie_rate: 42GB/s, flops: 504 TFLOPS, fp4_speedup: 3.3 }
  rtx-5090: { like: rtx-pro-6000, source: NVIDIA RTX 5090 specification; derated, memory: 32607MiB, multiprocessors: 170, flops: 210 TFLOPS }
  # Its memory is shared with the processor.
  gb10: { like: rtx-pro-6000, source: NVIDIA DGX Spark specification; derated, memory: 119GiB, memory_rate: 230GB/s, multiprocessors: 48, pcie_rate: 25GB/s, flops: 125 TFLOPS }

  mi300x:
    source: AMD Instinct MI300X specification; sweeps
    architecture: gfx942
    memory: 192GiB
    context: 300MiB
    memory_rate: 3900GB/s
    flops: 1307 TFLOPS
    matmul_efficiency: 0.5
    fp8_speedup: 1.8
    attention_efficiency: 0.35
    attention_backward_efficiency: 0.3
    kernel_time: 4us
    multiprocessors: 304
    channel_rate: 30GB/s
    interconnect: xgmi
    link_rate: 316GB/s
    mesh_gpus: 8
    link_latency: 1us
    pcie_rate: 50GB/s
    vendor_channels: 64
    nvls_channels: 0
  mi308x: { like: mi300x, source: published MI308X specifications; derated, multiprocessors: 80, flops: 232 TFLOPS }
  mi325x: { like: mi300x, source: AMD Instinct MI325X specification; derated, memory: 256GiB, memory_rate: 4400GB/s }
  mi300a: { like: mi300x, source: AMD Instinct MI300A specification; derated, memory: 128GiB, multiprocessors: 228, link_rate: 271GB/s, mesh_gpus: 4, flops: 981 TFLOPS }
  mi350x: { like: mi300x, source: AMD Instinct MI350X specification; derated, architecture: gfx950, memory: 288GiB, memory_rate: 6000GB/s, multiprocessors: 256, link_rate: 385GB/s, flops: 2300 TFLOPS, matmul_efficiency: 0.55, fp4_speedup: 3.3 }
  mi355x: { like: mi350x, source: AMD Instinct MI355X specification; sweeps, flops: 2500 TFLOPS }
  # One of the card's two dies, which is what a rank sees.
  mi250x: { like: mi300x, source: AMD Instinct MI250X specification; derated, architecture: gfx90a, memory: 64GiB, memory_rate: 1300GB/s, multiprocessors: 110, link_rate: 145GB/s, mesh_gpus: 2, pcie_rate: 24GB/s, vendor_channels: 24, flops: 191 TFLOPS, matmul_efficiency: 0.65, fp8_speedup: 0 }
  mi100: { like: mi250x, source: AMD Instinct MI100 specification; derated, architecture: gfx908, memory: 32GiB, memory_rate: 1000GB/s, multiprocessors: 120, link_rate: 100GB/s, mesh_gpus: 4, vendor_channels: 12, flops: 185 TFLOPS }
  mi210: { like: mi100, source: AMD Instinct MI210 specification; derated, architecture: gfx90a, memory: 64GiB, memory_rate: 1300GB/s, multiprocessors: 104, link_rate: 109GB/s, vendor_channels: 24, flops: 181 TFLOPS }
  rx-9060-xt: { like: mi100, source: AMD Radeon RX 9060 XT specification; derated, architecture: gfx1200, memory: 16GiB, memory_rate: 280GB/s, multiprocessors: 32, interconnect: pcie, flops: 103 TFLOPS }

  # One of the card's two tiles, which is what a rank sees.
  max-1550:
    source: Intel Data Center GPU Max 1550 specification; derated
    architecture: xe-hpc
    memory: 64GiB
    context: 300MiB
    memory_rate: 1000GB/s
    flops: 419 TFLOPS
    multiprocessors: 64
    channel_rate: 30GB/s
    interconnect: xelink
    link_rate: 100GB/s
    link_latency: 1.5us
    pcie_rate: 25GB/s
    vendor_channels: 16
    nvls_channels: 0
  arc-pro-b60: { like: max-1550, source: Intel Arc Pro B60 specification; sweeps, architecture: xe2, memory: 24GiB, memory_rate: 400GB/s, multiprocessors: 20, interconnect: pcie, pcie_rate: 18.5GB/s, flops: 98 TFLOPS }

networks:
  infiniband: { source: sweeps, latency: 2us, message_time: 0.62us, bulk_latency: 0.58us, efficiency: 0.98, spine_efficiency: 0.9, speed: 400Gb/s, max_rate: 1TB/s, gpudirect: true, rdma: true, is_nvlink: false }
  roce: { like: infiniband, latency: 2us, message_time: 1us, bulk_latency: 1us, efficiency: 0.96 }
  slingshot: { like: infiniband, latency: 1.6us, message_time: 1.7us, bulk_latency: 20.5us, efficiency: 0.93, spine_efficiency: 1, speed: 200Gb/s }
  efa: { like: infiniband, latency: 14us, message_time: 7.3us, bulk_latency: 2us, stated_latency: 75us, efficiency: 0.92, speed: 100Gb/s }
  tcp: { like: infiniband, latency: 12.2us, message_time: 2.6us, bulk_latency: 30us, efficiency: 0.94, spine_efficiency: 0.6, speed: 100Gb/s, max_rate: 2.98GB/s, gpudirect: false, rdma: false }
  tcpx: { like: infiniband, latency: 100us, message_time: 30us, efficiency: 0.8, speed: 200Gb/s }
  tcpxo: { like: infiniband, latency: 22us, message_time: 3us, bulk_latency: 4us, efficiency: 0.95, speed: 200Gb/s }
  nvlink: { like: infiniband, latency: 0us, efficiency: 1, rdma: false, is_nvlink: true }
