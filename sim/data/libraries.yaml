# Library profiles, by the versions at which behaviour changes. An entry holds until the next one,
# and the last of a library until its `newest`.
#
# Allocation rules and selection constants are those of the libraries' sources: NCCL's init.cc,
# graph/tuning.cc and transport/, RCCL's at ROCm 6.2.2 and later, and oneCCL's algorithm_utils.cpp.
# `launch` and `protocols` are what the hardware then does, and are set from published sweeps;
# `kernels` is measured with NCCL 2.32.7 on an H200.
libraries:
  nccl-2.18:
    newest: "2.32"
    launch: 4.32us
    kernels: 388MiB
    cumem: false
    lazy_connect: false
    max_channels: 32
    communicator_blocks: 1
    large_pool_when_alone: false
    ll_bytes: 524288
    ll128_bytes: 4915200
    has_pat: false
    has_tree: true
    has_pxn: true
    nvls_slot: 6MiB
    nvls_by_collective_channels: false
    nvls_rounding: 512MiB
    nvls_domain_channels: 32
    scratch: 0
    retains_scratch: false
    share_elements: 0
    has_old_work_queue: true
    has_launch_race: false
    keeps_stale_mappings: false
    has_host_cumem: false
    needs_multicast_slots: false
    ib_timeout: 18
  nccl-2.19: { like: nccl-2.18, cumem: true }
  nccl-2.20: { like: nccl-2.19, nvls_by_collective_channels: true, share_elements: 2048 }
  nccl-2.21: { like: nccl-2.20, nvls_slot: 3MiB }
  nccl-2.22: { like: nccl-2.21, lazy_connect: true, nvls_slot: 1MiB, nvls_by_collective_channels: false, nvls_rounding: 2MiB, share_elements: 0, has_old_work_queue: false }
  nccl-2.23: { like: nccl-2.22, communicator_blocks: 2, has_pat: true, ib_timeout: 20 }
  nccl-2.24: { like: nccl-2.23, has_host_cumem: true }
  nccl-2.25: { like: nccl-2.24, max_channels: 64, large_pool_when_alone: true }
  nccl-2.26: { like: nccl-2.25, has_launch_race: true }
  nccl-2.27: { like: nccl-2.25, nvls_domain_channels: 24 }
  nccl-2.29: { like: nccl-2.27, needs_multicast_slots: true }

  rccl-2.20: { like: nccl-2.18, newest: "2.27", launch: 13us, has_pxn: false, kernels: 0, ll_bytes: 262144, ll128_bytes: 458752, nvls_slot: 0, has_old_work_queue: false }
  rccl-2.25: { like: rccl-2.20, max_channels: 64, large_pool_when_alone: true }

  oneccl-2021.12: { like: rccl-2.20, newest: "2021.17", launch: 9us, ll128_bytes: 0, has_tree: false, retains_scratch: true }
  oneccl-2021.13: { like: oneccl-2021.12, scratch: 512MiB, retains_scratch: false }
  oneccl-2021.17: { like: oneccl-2021.13, keeps_stale_mappings: true }

# What a hop costs beyond the link's own latency. src/library/data.rs explains the fields.
protocols:
  LL: { step: 0.33us, network_step: 0.963us, crowding: 0.06us, network_crowding: 0.874, inflation: 2, network_inflation: 4, tree_factor: 1, slice: 2KiB, chunk: 32KiB }
  LL128: { step: 1.4us, network_step: 4.11us, crowding: 0.3us, network_crowding: 0.197, inflation: 1.0667, network_inflation: 1.73, tree_factor: 3, slice: 64KiB, chunk: 576000 }
  Simple: { step: 3.1us, network_step: 19.4us, crowding: 0.5us, network_crowding: 2.08, inflation: 1, network_inflation: 1, tree_factor: 1.5, slice: 256KiB, chunk: 2MiB }

# By GPU architecture. The lists are NCCL's caps in GB/s for one node, two nodes and more;
# `rates` is the payload that one channel really moves with LL, LL128 and Simple, and `network_rates`
# the same in an algorithm that spans nodes.
generations:
  - architectures: [sm70, sm75]
    ll: [39, 39, 20.4]
    ring_ll128: 20
    tree_ll128: [20, 20, 20]
    tree: [26.5, 18.5, 10]
    rates: [3.3, 11, 12]
    network_rates: [2.21, 7.7, 9.99]
  - architectures: [sm80, sm86, sm89, xe-hpc, xe2]
    ll: [87.7, 22.5, 19]
    ring_ll128: 20
    tree_ll128: [20, 20, 20]
    tree: [24, 23.6, 17.8]
    rates: [3.1, 11, 11.5]
    network_rates: [2.34, 8.32, 9.89]
  - architectures: [sm90, sm120]
    ll: [141, 45, 35]
    ring_ll128: 36.7
    tree_ll128: [36.7, 36.7, 29]
    tree: [38.7, 41.4, 36]
    rates: [6.5, 13.9, 23.2]
    network_rates: [4.21, 10.6, 21.2]
    # NVLS's share of the links' rate, and the rate of one of its channels.
    nvls: [0.85, 50]
  - architectures: [sm100]
    ll: [282, 90, 70]
    ring_ll128: 40
    tree_ll128: [55.6, 31.67, 20]
    tree: [70, 42.8, 24]
    rates: [6.5, 13.3, 26]
    network_rates: [4.78, 9.31, 22.4]
    nvls: [0.74, 50]
  # RCCL has models of its own, which this approximates in NCCL's terms.
  - architectures: [gfx908, gfx90a, gfx942, gfx950, gfx1200]
    ll: [120, 60, 45]
    ring_ll128: 0
    tree_ll128: [0, 0, 0]
    tree: [6, 9, 9]
    rates: [5, 6, 9]
    network_rates: [3.59, 4.2, 8.34]

# NCCL's estimates, in microseconds, for LL, LL128 and Simple.
estimates:
  ring: { base: [6.6, 14, 8.4], nvlink: [0.6, 1.9, 3.4], pcie: [1, 2.5, 5.7], network: [2.7, 4, 14] }
  tree: { base: [6.8, 14, 8.4], nvlink: [0.6, 1.25, 4], pcie: [1, 1.9, 4], network: [5, 8.5, 14] }
  # The share of a tree's bandwidth that is reached at 64 B, 128 B, and so on to 256 MiB.
  tree_by_size:
    - [1, 1, 1, 1, 0.9, 0.8, 0.7, 0.7, 0.7, 0.7, 0.6, 0.5, 0.4, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1, 1, 1]
    - [1, 1, 1, 1, 1, 0.9, 0.8, 0.8, 0.8, 0.7, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.8, 0.9, 0.9, 0.9, 0.9, 1, 1]
    - [0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9, 0.8, 0.7, 0.6, 0.6, 0.5, 0.5, 0.5, 0.5, 0.6, 0.7, 0.8, 0.7, 0.7, 0.8, 0.9, 0.9]
