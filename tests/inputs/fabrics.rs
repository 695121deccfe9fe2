//! Files that describe a fabric.

use serde_json::json;

use crate::common::{file, json, ringwright, scenario};
use crate::resaved;

pub const SLURM: &str = "# Two halls
SwitchName=a0 Nodes=r[1-2]n[08-09]
SwitchName=a1 Nodes=r3n[1,3],\\
r3x LinkSpeed=400
SwitchName=b0 Nodes=far[998-1002]
SwitchName=hall-a Switches=a[0-1]
SwitchName=hall-b Switches=b0
SwitchName=core Switches=hall-a,hall-b
";

/// Four leaves on two rails, each with four nodes and two uplinks, and a storage server.
fn ibnetdiscover() -> String {
    let mut text = String::from("#\n# Topology file\n#\n\n");
    let header = |guid: u32| {
        format!(
            "switchguid={guid:#x}\nSwitch\t64 \"S-{guid:016x}\"\t\t# \"sw\" base port 0 lid 1 lmc 0\n"
        )
    };
    let port = |kind: char, guid: u32, name: &str| {
        format!("[1]\t\"{kind}-{guid:016x}\"[1]({guid:x}) \t\t# \"{name}\" lid 9 4xNDR\n")
    };
    for leaf in 0..4 {
        text += &header(leaf);
        for node in 0..4 {
            let name = format!("node{} mlx5_{}", leaf / 2 * 4 + node, leaf % 2);
            text += &port('H', 100 + 4 * leaf + node, &name);
        }
        text += &port('H', 200 + leaf, "Mellanox Technologies Aggregation Node");
        text += &port('S', 9, "spine").repeat(2);
    }
    text += &header(9);
    text += &port('H', 300, "storage mlx5_0");
    for leaf in 0..4 {
        text += &port('S', leaf, "leaf").repeat(2);
    }
    text + "\nCa\t1 \"H-0000000000000064\"\t\t# \"node0 mlx5_0\"\n[1](64) \t\"S-0000000000000000\"[1]\t\t# lid 9 lmc 0 \"sw\" lid 1 4xNDR\n"
}

fn topo(bytes: &[u8]) -> serde_json::Value {
    json(&["topo", &file(bytes)], 0)
}

#[test]
fn slurms_tree_gives_leaves_and_pods_however_it_is_saved() {
    let fabric = topo(SLURM.as_bytes());
    assert_eq!(
        [&fabric["nodes_per_leaf"], &fabric["nodes_per_pod"]],
        [&json!([4, 3, 5]), &json!([7, 5])]
    );
    for bytes in resaved(SLURM) {
        assert_eq!(topo(&bytes), fabric);
    }
    assert!(ringwright(&["topo", &scenario(SLURM)]).stdout.contains("3 leaves of 3 to 5 nodes"));
    assert_eq!(
        topo(b"BlockName=b1 Nodes=n[1-18]\nBlockName=b2 Nodes=n[19-36]\nBlockSizes=18")["nvlink_nodes"],
        18
    );
}

#[test]
fn ibnetdiscover_gives_rails_and_their_oversubscription() {
    let fabric = topo(ibnetdiscover().as_bytes());
    let keys = ["nodes_per_leaf", "topology", "nics_per_node", "speed_gbps", "oversubscription"];
    assert_eq!(json!(keys.map(|key| &fabric[key])), json!([[4, 4], "rail-optimised", 2, 400, 2.0]));
    assert!(fabric["notes"][0].as_str().unwrap().starts_with("hosts that are left out"));
    for bytes in resaved(&ibnetdiscover()) {
        assert_eq!(topo(&bytes), fabric);
    }
}

#[test]
fn leaves_that_no_switch_joins_are_rails_only() {
    let whole = ibnetdiscover();
    let leaves = whole[..whole.find("switchguid=0x9").unwrap()].lines();
    let lines = Vec::from_iter(leaves.filter(|line| !line.contains("]\t\"S-")));
    assert_eq!(topo(lines.join("\n").as_bytes())["topology"], "rail-only");
}

#[test]
fn a_scenario_takes_its_fabric_from_either_key() {
    let time = |cluster: &str| {
        let rest = "library: nccl, workload: [ all_to_all: { size: 256MiB } ]";
        let file = scenario(&format!(
            "{{ cluster: {{ gpu: h100, gpus_per_node: 2, {cluster} }}, {rest} }}"
        ));
        json(&["sim", &file], 0)["time_us"].as_f64().unwrap()
    };
    let fabric = scenario(&ibnetdiscover());
    let by_hand = time("nodes: 8, network: { nodes_per_leaf: 4, oversubscription: 2 }");
    assert_eq!(time(&format!("from: {}", &*fabric)), by_hand);
    assert_eq!(time(&format!("network: {{ from: {} }}", &*fabric)), by_hand);
    assert!(time(&format!("network: {{ from: {}, oversubscription: 1 }}", &*fabric)) < by_hand);
}

#[test]
fn a_broken_fabric_is_refused_with_its_cause() {
    let whole = ibnetdiscover();
    for (text, cause) in [
        ("SwitchName=a Nodes=n[1-", "line 1: `n[1-` has a bracket without its partner"),
        ("SwitchName=a Nodes=n[4-1]", "not a list of numbers"),
        ("SwitchName=a Nodes=n[1-99999999999]", "over the limit"),
        ("SwitchName=a Node=n1", "did you mean `nodes`?"),
        ("SwitchName=a Nodes=n1\nSwitchName=b Switches=c", "`c` has no line"),
        ("SwitchName=a", "names no node"),
        (&whole[..whole.find("switchguid=0x9").unwrap()], "cut short"),
        (&whole.replace("4xNDR", ""), "line 7: expected a port"),
    ] {
        let error = ringwright(&["topo", &scenario(text)]).error_text();
        assert!(error.contains(cause), "{error}");
    }
}
