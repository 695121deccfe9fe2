use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use ringwright_telemetry::publisher;
use ringwright_text::BadInput;

use crate::watched::{self, Library, Outputs, with_first};
use crate::{library, output};

const PLUGIN_VARIABLE: &str = "NCCL_PROFILER_PLUGIN";
/// From 2.29.2 on, NCCL fuses broadcasts on a path that tells a plugin nothing.
const FUSION_VARIABLE: &str = "NCCL_ALLGATHERV_ENABLE";

/// Run a program on its own NCCL or RCCL, so that `top` can show it
#[derive(clap::Args)]
#[command(after_help = "The exit status is the program's.\n\n\
    Examples:\n  ringwright watch -- torchrun --nproc-per-node 8 train.py\n  \
    srun ringwright watch --dir /shared/job -- python train.py\n  \
    ringwright watch --dir /shared/job --print-env")]
pub struct Arguments {
    #[command(flatten)]
    outputs: Outputs,
    /// Put the plugin in DIR, and print the variables for a launcher such as Ray or Kubernetes
    #[arg(long, requires = "dir", conflicts_with_all = ["command", "metrics", "report", "emit_scenario"])]
    print_env: bool,
    /// Follow the calls in CUDA graphs too, which makes each of them some microseconds slower
    #[arg(long)]
    graphs: bool,
    /// The program and its arguments
    #[arg(required_unless_present = "print_env", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What makes NCCL load the plugin. It is preloaded too, for its allocation hooks.
fn variables(plugin: &Path, follows_graphs: bool) -> Vec<(&'static str, OsString)> {
    let is_another = |name: &OsString| {
        !name.is_empty() && !name.as_bytes().ends_with(library::PROFILER.name.as_bytes())
    };
    let earlier = std::env::var_os(PLUGIN_VARIABLE).filter(is_another);
    let own = [(PLUGIN_VARIABLE, plugin.into()), ("LD_PRELOAD", with_first("LD_PRELOAD", plugin))];
    let next = earlier.map(|name| (publisher::NEXT_PLUGIN_VARIABLE, name));
    let unfused =
        std::env::var_os(FUSION_VARIABLE).is_none().then(|| (FUSION_VARIABLE, "0".into()));
    let graphs = follows_graphs.then(|| (publisher::GRAPHS_VARIABLE, "1".into()));
    own.into_iter().chain(next).chain(unfused).chain(graphs).collect()
}

fn print_variables(folder: &Path, follows_graphs: bool) -> Result<ExitCode, BadInput> {
    let folder = watched::make_folder(folder)?;
    let mut all = variables(&library::PROFILER.install(&folder)?, follows_graphs);
    all.push((publisher::FOLDER_VARIABLE, folder.into()));
    let lines = all.iter().map(|(name, value)| format!("{name}={}\n", value.display()));
    output::result(&String::from_iter(lines), false).map(|()| ExitCode::SUCCESS)
}

pub fn main(arguments: &Arguments) -> Result<ExitCode, BadInput> {
    if let Some(folder) = arguments.outputs.dir.as_ref().filter(|_| arguments.print_env) {
        return print_variables(folder, arguments.graphs);
    }
    arguments.outputs.check(&arguments.command)?;
    let (folder, plugin) = library::PROFILER.unpack()?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).envs(variables(&plugin, arguments.graphs));
    arguments.outputs.run(command, folder.path(), Library::Vendors)
}
