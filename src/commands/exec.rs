use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::process::{Command, ExitCode};

use ringwright_text::BadInput;

use crate::library;
use crate::watched::{Library, Outputs, with_first};

const OTHER_NAMES: [&str; 3] = ["libnccl.so", "librccl.so", "librccl.so.1"];
/// vLLM and SGLang load the library themselves, from the path in these.
const PATH_VARIABLES: [&str; 3] =
    ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH", "SGLANG_DIFFUSION_NCCL_SO_PATH"];

/// Run a program with Ringwright in place of NCCL or RCCL
#[derive(clap::Args)]
#[command(after_help = "The exit status is the program's.\n\n\
    Example:\n  ringwright exec --report memory.txt -- torchrun --nproc-per-node 2 train.py")]
pub struct Arguments {
    #[command(flatten)]
    outputs: Outputs,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn main(arguments: &Arguments) -> Result<ExitCode, BadInput> {
    arguments.outputs.check(&arguments.command)?;
    let (folder, library) = library::NCCL.unpack()?;
    for name in OTHER_NAMES {
        symlink(&library, folder.path().join(name))
            .map_err(|error| BadInput(format!("cannot write in {:?}: {error}", folder.path())))?;
    }
    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    command.env("LD_PRELOAD", with_first("LD_PRELOAD", &library));
    command.env("LD_LIBRARY_PATH", with_first("LD_LIBRARY_PATH", folder.path()));
    command.envs(PATH_VARIABLES.map(|variable| (variable, &library)));
    arguments.outputs.run(command, folder.path(), Library::Ringwright)
}
