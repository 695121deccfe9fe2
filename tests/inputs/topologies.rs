use serde_json::{Value, json};

use crate::common::{file, json, ringwright, scenario};
use crate::{prefixed, resaved};

const DUMP: &str = r#"<!-- two bridged cards, and a third -->
<system version="1">
  <cpu numaid="1">
    <pci busid="0000:10:00.0" class="0x060400">
      <pci busid="0000:11:00.0" class="0x030200" device="0x2204">
        <gpu dev="0" sm="86"><nvlink target="0000:12:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:12:00.0" class="0x030200" device="0x2204">
        <gpu dev="1" sm="86"><nvlink target="0000:11:00.0" count="4" tclass="0x030200"/></gpu>
      </pci>
      <pci busid="0000:13:00.0" class="0x020700"><nic><net name="ib0" speed="200000"/></nic></pci>
    </pci>
    <nic><net name="bridge0" speed="10000" gdr="0"/></nic>
  </cpu>
  <cpu numaid="3">
    <pci busid="0000:90:00.0" class="0x030200" device="0x2204"><gpu dev="2" sm="86"/></pci>
    <nic><net name="bridge0" speed="10000" gdr="0"/></nic>
  </cpu>
</system>
"#;

const HINT: &str = r#"<system version="1">
  <cpu numaid="0">
    <pci busid="ffff:ff:01.0" class="0x060400">
      <pci busid="0001:00:00.0" class="0x030200"/>
      <pci busid="0002:00:00.0" class="0x030200"/>
      <pci busid="0101:00:00.0" class="0x020700"/>
    </pci>
  </cpu>
</system>
"#;

const NVIDIA: &str = "$ nvidia-smi topo -m
\t\x1b[4mGPU0\tGPU1\tGPU2\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\x1b[0m
GPU0\t X \tNV18\tNV18\tPIX\t\t0\t\tN/A
GPU1\tNV18\t X \tNV18\tNODE\t0-7,16-23\t0\t\tN/A
GPU2\tNV18\tNV18\t X \tSYS\t8-15\t1\t\tN/A
NIC0\tPIX\tNODE\tSYS\t X
";

const ROCM: &str = "====== Weight between two GPUs ======
       GPU0  GPU1  GPU2
GPU0   0     15    30
GPU1   15    0     15
GPU2   30    15    0
====== Link Type between two GPUs ======
       GPU0  GPU1  GPU2
GPU0   0     XGMI  XGMI
GPU1   XGMI  0     XGMI
GPU2   XGMI  XGMI  0
GPU[0]  : (Topology) Numa Node: 2
GPU[1]  : (Topology) Numa Node: 2
GPU[2]  : (Topology) Numa Node: 5
";

const AMD: &str = "LINK TYPE TABLE:
              0000:05:00.0  0000:26:00.0
0000:05:00.0  SELF          XGMI
0000:26:00.0  XGMI          SELF
";

const AMD_JSON: &str = r#"[{"gpu": 0, "links": [{"gpu": 1, "link_type": "PCIE"}]},
  {"gpu": 1, "link_type": {"gpu_0": "PCIE"}}]"#;

const INTEL: &str = "        |GPU 0/0|GPU 0/1|GPU 1/0|CPU Affinity
GPU 0/0 |S      |MDF    |XL8    |0-3
GPU 0/1 |MDF    |S      |XL*    |0-3
GPU 1/0 |XL8    |XL*    |S      |4-7
";

/// With the GPUs, NICs, NUMA nodes (0 for unknown), linked pairs and reachable pairs.
pub const ALL: [(&str, [u64; 5]); 7] = [
    (DUMP, [3, 2, 2, 1, 1]),
    (HINT, [2, 1, 1, 0, 0]),
    (NVIDIA, [3, 1, 2, 3, 3]),
    (ROCM, [3, 0, 2, 2, 3]),
    (AMD, [2, 0, 0, 1, 1]),
    (AMD_JSON, [2, 0, 0, 0, 0]),
    (INTEL, [3, 0, 2, 1, 3]),
];

fn all_reduce(topology: &str, keys: &str) -> Value {
    let topology = scenario(topology);
    let text = format!(
        "cluster: {{ from: {}, {keys} }}\nworkload: [ all_reduce: {{ size: 384MiB }} ]",
        &*topology
    );
    json(&["sim", &scenario(&text)], 0)
}

#[test]
fn each_format_is_read_however_it_was_pasted() {
    for (text, expected) in ALL {
        let quoted = (text != AMD_JSON).then(|| prefixed("> ", text).into_bytes());
        for bytes in resaved(text).into_iter().chain(quoted) {
            let read = json(&["topo", &file(&bytes)], 0);
            let keys = ["gpus", "nics", "numa_nodes", "linked_gpu_pairs", "reachable_gpu_pairs"];
            assert_eq!(keys.map(|key| read[key].as_u64().unwrap_or(0)), expected, "{text}");
        }
        assert_eq!(all_reduce(text, "nodes: 2")["ranks"], 2 * expected[0]);
    }
}

#[test]
fn the_drawing_shows_the_tree_and_the_links() {
    insta::assert_snapshot!(ringwright(&["topo", &scenario(DUMP)]).stdout);
}

#[test]
fn a_hint_leaves_the_links_unknown_and_not_absent() {
    assert!(
        ringwright(&["topo", &scenario(HINT)]).stdout.contains("links between GPUs, which may")
    );
    let report = all_reduce(HINT, "gpu: a100-sxm-40gb");
    assert_eq!(report["hardware"], "2 a100-sxm-40gb (nvswitch)");
    assert!(
        report["warnings"][0].as_str().unwrap().contains("does not say how the GPUs are linked")
    );
    assert_eq!(all_reduce(AMD_JSON, "")["hardware"], "2 mi100 (pcie)");
}

#[test]
fn irregular_links_are_simulated_and_own_keys_come_first() {
    let time = |keys| all_reduce(DUMP, keys)["time_us"].as_f64().unwrap();
    assert!(time("gpus_per_node: 2") < 0.7 * time("gpus_per_node: 2, interconnect: pcie"));
    assert!(time("nodes: 2, network: { speed: 10Gb/s }") > 4.0 * time("nodes: 2"));
    assert_eq!(all_reduce(DUMP, "")["warnings"], json!([]));
}

#[test]
fn look_alikes_and_damage_are_refused_by_name() {
    let cases = [
        ("<graphs version=\"1\"><graph/></graphs>".into(), "NCCL_GRAPH_FILE"),
        ("\tGPU0\tGPU1\nGPU0\tX\tOK\nGPU1\tOK\tX\n".into(), "topo -p2p"),
        (DUMP[..400].into(), "line "),
        (DUMP.replace("</system>", ""), "cut short"),
        (format!("<system>{}", "<pci>".repeat(100)), "limit of 64 levels"),
        (NVIDIA.replace("GPU2\tNV18\tNV18", "GPU2\tNV18\tSYS"), "the other way it is `sys`"),
        (NVIDIA.replace("\tPIX\t\t", "\tFAR\t\t"), "`far` in the row of gpu0"),
        (NVIDIA.lines().take(4).collect::<Vec<_>>().join("\n"), "no row for gpu2"),
        ("nothing of the kind".into(), "is not NCCL's topology XML"),
    ];
    for (text, cause) in cases {
        let error_text = ringwright(&["topo", &scenario(&text)]).error_text();
        assert!(error_text.contains(cause), "{error_text}");
    }
    let bare = scenario("<system><cpu><pci busid=\"0000:00:01.0\"/></cpu></system>");
    let cluster = scenario(&format!("cluster: {{ from: {} }}", &*bare));
    assert!(ringwright(&["sim", &cluster]).error_text().contains("the file names no GPU"));
}

fn simulated(topology: &str) -> Value {
    let topology = scenario(topology);
    let cluster = format!("cluster: {{ from: {} }}", &*topology);
    json(
        &[
            "sim",
            &scenario(&format!(
                "{cluster}\nlibrary: nccl\nworkload: [ all_reduce: {{ size: 1GiB }} ]"
            )),
        ],
        0,
    )
}

#[test]
fn a_page_or_the_number_of_links_tells_the_gpu() {
    let hardware = |text: &str| simulated(text)["hardware"].as_str().unwrap().to_owned();
    assert!(hardware(&NVIDIA.replace("NV18", "NV12")).contains("a100-sxm-80gb"));
    assert!(
        hardware(&format!("GPU models and configuration:\nGPU 0: NVIDIA H20\n\n{NVIDIA}"))
            .contains("3 h20")
    );
    // A pair of a board of four has a third of its links.
    let pair = |links: &str| {
        let text = format!("GPU 0: NVIDIA H200\nGPU0 GPU1\nGPU0 X {links}\nGPU1 {links} X\n");
        simulated(&text)["collectives"][0]["busbw_gbs"].as_f64().unwrap()
    };
    assert!((100.0..121.0).contains(&pair("NV6")) && pair("NV18") > 300.0);
}

#[test]
fn headings_that_have_run_together_are_parted_and_a_lost_one_is_refused() {
    let whole = json(&["topo", &scenario(NVIDIA)], 0);
    for joined in ["GPU1\tGPU2\tNIC0", "NIC0\tCPU"] {
        let text = NVIDIA.replace(joined, &joined.replace('\t', ""));
        assert_eq!(json(&["topo", &scenario(&text)], 0), whole);
    }
    let text = NVIDIA.replace("\tNIC0\tCPU", "\tCPU");
    assert!(ringwright(&["topo", &scenario(&text)]).error_text().contains("more links than"));
}

#[test]
fn lstopo_gives_gpus_their_links_and_nics() {
    let gpu = |number: u32| {
        format!(
            r#"<object type="PCIDev" pci_busid="0000:1{number}:00.0" pci_type="0302 [10de:20b5] [10de:1533] a1">
                 <object type="OSDev" gp_index="5{number}" name="nvml{number}" osdev_type="1"/></object>"#
        )
    };
    let text = format!(
        r#"<?xml version="1.0"?><!DOCTYPE topology SYSTEM "hwloc2.dtd">
        <topology version="2.0"><object type="Machine" nodeset="0x3">
          <object type="Package" os_index="0" nodeset="0x1"><object type="NUMANode" os_index="0" nodeset="0x1"/>
            <object type="Bridge">{}{}<object type="PCIDev" pci_type="0300 [1a03:2000] [1a03:2000] 41"/></object>
          </object>
          <object type="Package" os_index="1" nodeset="0x2"><object type="NUMANode" os_index="1" nodeset="0x2"/>
            <object type="Bridge">{}<object type="PCIDev" pci_type="0207 [15b3:101b] [15b3:0007] 00"/>
              <object type="PCIDev" pci_type="0207 [15b3:101b] [15b3:0007] 00">
                <object type="OSDev" name="mlx5_1"><info name="Port1State" value="1"/></object></object></object>
          </object></object>
          <distances2 type="OSDev" nbobjs="3" name="NVLinkBandwidth" indexing="gp">
            <indexes>50 51 52 </indexes><u64values>1000000 300000 0 300000 </u64values><u64values>1000000 0 0 0 1000000</u64values>
          </distances2></topology>"#,
        gpu(0),
        gpu(1),
        gpu(2)
    );
    for bytes in resaved(&text) {
        let machine = json(&["topo", &file(&bytes)], 0);
        let keys = ["format", "gpus", "gpu", "nics", "numa_nodes", "linked_gpu_pairs"];
        assert_eq!(
            json!(keys.map(|key| &machine[key])),
            json!(["lstopo", 3, "a100-pcie-80gb", 1, 2, 1])
        );
    }
}
