# Machines by name, as their makers and cloud providers specify them. Each is a `cluster` of a scenario.
dgx-1: { gpu: v100-sxm2-32gb, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 4, speed: 100Gb/s } }
dgx-a100: { gpu: a100-sxm-80gb, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 200Gb/s } }
dgx-h100: { gpu: h100-sxm, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 400Gb/s } }
dgx-h200: { gpu: h200, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 400Gb/s } }
dgx-b200: { gpu: b200, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 400Gb/s } }
gb200-nvl72: { gpu: gb200, nodes: 18, gpus_per_node: 4, sockets: 2, nvlink_nodes: 18, network: { kind: infiniband, nics_per_node: 4, speed: 400Gb/s } }
gb300-nvl72: { gpu: gb300, nodes: 18, gpus_per_node: 4, sockets: 2, nvlink_nodes: 18, network: { kind: infiniband, nics_per_node: 4, speed: 800Gb/s } }
aws-p4d: { gpu: a100-sxm-40gb, gpus_per_node: 8, network: { kind: efa, nics_per_node: 4, speed: 100Gb/s, topology: fat-tree } }
aws-p5: { gpu: h100-sxm, gpus_per_node: 8, network: { kind: efa, nics_per_node: 32, speed: 100Gb/s, topology: fat-tree } }
azure-ndv4: { gpu: a100-sxm-40gb, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 200Gb/s } }
azure-ndv5: { gpu: h100-sxm, gpus_per_node: 8, network: { kind: infiniband, nics_per_node: 8, speed: 400Gb/s } }
mi300x-node: { gpu: mi300x, gpus_per_node: 8, network: { kind: roce, nics_per_node: 8, speed: 400Gb/s } }
aurora: { gpu: max-1550, gpus_per_node: 12, network: { kind: slingshot, nics_per_node: 8, speed: 200Gb/s, topology: fat-tree } }
