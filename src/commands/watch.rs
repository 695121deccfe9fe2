use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, ExitCode};

use ringwright_telemetry::publisher;
use ringwright_text::BadInput;

use crate::environment::{Environment, Variables};
use crate::library;
use crate::watched::{Library, Outputs, with_first};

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
    #[command(flatten)]
    environment: Environment,
    /// Follow the calls in CUDA graphs too, which makes each of them some microseconds slower
    #[arg(long)]
    graphs: bool,
    /// The program and its arguments
    #[arg(required_unless_present = "Environment", trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// What makes NCCL load the plugin. It is preloaded too, for its allocation hooks.
fn variables(plugin: &Path, follows_graphs: bool) -> Variables {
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

pub fn main(arguments: &Arguments) -> Result<ExitCode, BadInput> {
    if arguments.environment.is_wanted() {
        let folder = arguments.outputs.dir.as_deref();
        let variables = |plugin: &Path| variables(plugin, arguments.graphs);
        return arguments.environment.print(&library::PROFILER, folder, true, variables);
    }
    arguments.outputs.check(&arguments.command)?;
    let (folder, plugin) = library::PROFILER.unpack()?;
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]).envs(variables(&plugin, arguments.graphs));
    arguments.outputs.run(command, folder.path(), Library::Vendors)
}
