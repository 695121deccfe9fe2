//! `nvidia-smi topo -m` and `xpu-smi topology -m`.

use ringwright_sim::catalogue::Interconnect;
use ringwright_text::pattern;

use crate::table::Table;
use crate::{Links, Nic, Part, Topology, components, distinct, pairs};

const UNDER_A_SWITCH: [&str; 2] = ["pix", "pxb"];
const OTHER_CELLS: [&str; 9] = ["x", "s", "phb", "node", "sys", "soc", "mdf", "xl*", "c2c"];
const P2P_CELLS: [&str; 7] = ["ok", "ns", "cns", "gns", "tns", "dr", "u"];
/// No GPU has more NVLinks, so a table that would need more is of a switch.
const MOST_NVLINKS: usize = 18;

fn link_count(cell: &str) -> Option<u32> {
    cell.strip_prefix("nv").or(cell.strip_prefix("xl"))?.parse::<u8>().ok().map(u32::from)
}

fn check(table: &Table) -> Result<(), String> {
    for (at, row) in table.rows.iter().enumerate() {
        let is_known = |cell: &&str| {
            link_count(cell).is_some()
                || UNDER_A_SWITCH.contains(cell)
                || OTHER_CELLS.contains(cell)
        };
        let label = table.labels[at];
        if row.get(table.labels.len()).is_some_and(is_known) {
            return Err(format!("the row of {label} has more links than the heading has names"));
        }
        match row[..table.labels.len()].iter().find(|cell| !is_known(cell)) {
            Some(cell) if P2P_CELLS.contains(cell) => {
                return Err("it comes from `nvidia-smi topo -p2p`, which names no links; use `nvidia-smi topo -m`".into());
            }
            Some(cell) => return Err(format!("`{cell}` in the row of {label} is no kind of link")),
            None if !["x", "s"].contains(&row[at]) => {
                return Err(format!("the row of {label} has `{}` where it meets itself", row[at]));
            }
            None => {}
        }
    }
    Ok(())
}

/// Each GPU's NUMA node, or else its processors. Only the first field is ever left empty.
fn numa_nodes(table: &Table) -> Vec<Option<String>> {
    let named = table.further.iter().filter(|word| **word == "numa").count();
    let field = |from_the_right: usize| -> Vec<_> {
        let of_row = |row: &Vec<&str>| {
            let fields = &row[table.labels.len()..];
            let field = fields.iter().rev().nth(from_the_right.checked_sub(1)?)?;
            field.starts_with(|c: char| c.is_ascii_digit()).then(|| field.to_string())
        };
        table.rows.iter().map(of_row).collect()
    };
    Some(field(named))
        .filter(|all| all.iter().any(Option::is_some))
        .unwrap_or_else(|| field(named + 1))
}

fn links(table: &Table, is_intel: bool) -> Links {
    let gpus = table.rows.len();
    let mut links =
        Links::new(if is_intel { Interconnect::XeLink } else { Interconnect::NvlinkMesh });
    for (a, b) in pairs(gpus) {
        links.direct.extend(link_count(table.rows[a][b]).map(|count| ((a, b), count)));
        if table.rows[a][b] == "mdf" {
            links.on_one_card.insert((a, b));
        }
    }
    let of_first: u32 = links.direct.range(..(1, 0)).map(|link| link.1).sum();
    if !is_intel && links.direct.len() == pairs(gpus).count() && of_first as usize > MOST_NVLINKS {
        let to_switch = links.direct.values().copied().max().unwrap_or(0);
        links = Links {
            switched: (0..gpus).collect(),
            to_switch,
            ..Links::new(Interconnect::NvSwitch)
        };
    }
    links
}

pub fn parse(text: &str) -> Result<Topology, String> {
    // Intel's labels have a space.
    let text = (0..10).fold(text.to_owned(), |text, digit| {
        text.replace(&format!("gpu {digit}"), &format!("gpu{digit}"))
    });
    // A paste may have lost the tab between two headings.
    let joined = pattern!(
        r"([0-9]|affinity)(gpu[0-9]|nic[0-9]|mlx[0-9]|cpu affinity|numa affinity|gpu numa)"
    );
    let text = joined.replace_all(&joined.replace_all(&text, "$1 $2"), "$1 $2").into_owned();
    let table = Table::find(&text)?.ok_or(
    "it is not NCCL's topology XML, lstopo's or Slurm's topology.conf, nor the output of `nvidia-smi topo -m`, \
     `rocm-smi --showtopo`, `amd-smi topology`, `xpu-smi topology -m` or `ibnetdiscover`",
)?;
    check(&table)?;
    let Table { labels, rows, .. } = &table;
    let numa = numa_nodes(&table);
    let is_near = |gpu: usize, other: usize| {
        rows.get(gpu).is_some_and(|row| UNDER_A_SWITCH.contains(&row[other]))
    };
    let lowest = components(labels.len(), is_near);
    let nearest_gpu = |at: usize| {
        let distance = |gpu: &usize| {
            ["x", "s", "pix", "pxb", "phb", "node"].iter().position(|cell| *cell == rows[*gpu][at])
        };
        (0..rows.len()).filter(|gpu| distance(gpu).is_some()).min_by_key(distance)
    };
    let part = |at: usize| Part {
        name: labels[at].into(),
        numa: nearest_gpu(at).and_then(|gpu| numa[gpu].clone()),
        switch: Some(lowest[at])
            .filter(|first| lowest.iter().filter(|each| *each == first).count() > 1),
    };
    let nic = |at| Nic { is_aside: part(at).switch.is_none(), part: part(at), gigabits: None };
    let is_intel = rows[0][0] == "s";
    Ok(Topology {
        format: if is_intel { "xpu-smi topology -m" } else { "nvidia-smi topo -m" },
        gpus: (0..rows.len()).map(part).collect(),
        nics: (rows.len()..labels.len()).map(nic).collect(),
        numa_nodes: distinct(numa.iter()),
        links: Some(links(&table, is_intel)),
        relative: is_intel.then_some("max-1550"),
        ..Topology::default()
    })
}
