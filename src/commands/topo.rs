use std::path::PathBuf;
use std::process::Command;

use ringwright_text::{BadInput, Source};
use ringwright_topology::{FabricFile, Topology};

use crate::doctor::child;
use crate::output;

const TOOLS: [&[&str]; 4] = [
    &["nvidia-smi", "topo", "-m"],
    &["rocm-smi", "--showtopo"],
    &["amd-smi", "topology"],
    &["xpu-smi", "topology", "-m"],
];

/// Draw a machine or a fabric, and say what its description leaves unknown
#[derive(clap::Args)]
#[command(after_help = "A scenario takes the same file as `cluster: { from: FILE }`.\n\n\
    Example:\n  nvidia-smi topo -m > node.txt && ringwright topo node.txt")]
pub struct Arguments {
    /// NCCL's or lstopo's XML, Slurm's topology.conf, or what nvidia-smi, rocm-smi, amd-smi, xpu-smi
    /// or ibnetdiscover prints [default: this machine]
    file: Option<PathBuf>,
    /// Print what it states as JSON
    #[arg(long)]
    json: bool,
}

fn this_machine() -> Topology {
    let ask = |tool: &&[&str]| {
        let printed = child::run(Command::new(tool[0]).args(&tool[1..]), child::DEADLINE).ok()?;
        let unread = |cause: &String| output::note(format_args!("warning: {}: {cause:?}", tool[0]));
        Topology::parse(&printed).inspect_err(unread).ok()
    };
    TOOLS.iter().find_map(ask).unwrap_or_else(|| {
        let entries = std::fs::read_dir("/sys/devices/system/node").ok();
        let is_node = |entry: &std::fs::DirEntry| entry.path().join("cpulist").exists();
        Topology::without_gpus(entries.map(|entries| entries.flatten().filter(is_node).count()))
    })
}

pub fn main(Arguments { file, json }: &Arguments) -> Result<bool, BadInput> {
    let Some(path) = file else { return output::result(&this_machine(), *json).map(|()| true) };
    let source = Source::file(path)?;
    match FabricFile::of(&source)? {
        Some(fabric) => output::result(&fabric, *json)?,
        None => output::result(&Topology::of(&source)?, *json)?,
    }
    Ok(true)
}
