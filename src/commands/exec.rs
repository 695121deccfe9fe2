use std::ffi::OsString;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use ringwright_importers::{CallLogs, Imported};
use ringwright_runtime::watch::call_log;
use ringwright_text::BadInput;

use crate::children::Children;
use crate::{library, output};

const OTHER_NAMES: [&str; 3] = ["libnccl.so", "librccl.so", "librccl.so.1"];
/// vLLM and SGLang load the library themselves, from the path in these.
const PATH_VARIABLES: [&str; 3] =
    ["VLLM_NCCL_SO_PATH", "SGLANG_NCCL_SO_PATH", "SGLANG_DIFFUSION_NCCL_SO_PATH"];

/// Run a program with Ringwright in place of NCCL or RCCL
#[derive(clap::Args)]
#[command(after_help = "The exit status is the program's.\n\n\
    Example:\n  ringwright exec --report memory.txt -- torchrun --nproc-per-node 2 train.py")]
pub struct Arguments {
    /// Write the job's communicators and calls as a scenario
    #[arg(long, value_name = "FILE")]
    emit_scenario: Option<PathBuf>,
    /// Write what memory the library has held: JSON if the name ends in .json, or else text
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn put_first(command: &mut Command, variable: &str, path: &Path) {
    let mut list = OsString::from(path);
    if let Some(rest) = std::env::var_os(variable).filter(|rest| !rest.is_empty()) {
        list.extend([":".into(), rest]);
    }
    command.env(variable, list);
}

fn write_outputs(arguments: &Arguments, log_folder: &Path) -> Result<(), BadInput> {
    let call_logs = CallLogs::read(log_folder)
        .map_err(|error| BadInput(format!("cannot read what the job did: {error}")))?;
    if call_logs.is_empty() {
        output::note(
            "warning: no call reached Ringwright to make a communicator. The program may not use \
             NCCL, or may have it linked in statically.",
        );
    }
    if let Some(path) = &arguments.report
        && let Some(report) = call_logs.memory()
    {
        let is_json = path.extension().is_some_and(|extension| extension == "json");
        output::file(path, output::text(&report, is_json)?.as_bytes())?;
    }
    if let Some(path) = &arguments.emit_scenario
        && let Some(Imported { scenario, notes }) = call_logs.scenario()
    {
        for warning in notes {
            output::note(format_args!("warning: {warning}"));
        }
        output::file(path, scenario.as_bytes())?;
    }
    Ok(())
}

fn prepare_folder(folder: &Path, library: &Path, log_folder: &Path) -> std::io::Result<()> {
    for name in OTHER_NAMES {
        symlink(library, folder.join(name))?;
    }
    std::fs::create_dir(log_folder)
}

pub fn main(arguments: &Arguments) -> Result<ExitCode, BadInput> {
    output::check_paths(&arguments.command, [&arguments.report, &arguments.emit_scenario])?;
    let (folder, library) = library::unpack()?;
    let log_folder = folder.path().join("calls");
    prepare_folder(folder.path(), &library, &log_folder)
        .map_err(|error| BadInput(format!("cannot write in {:?}: {error}", folder.path())))?;

    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    put_first(&mut command, "LD_PRELOAD", &library);
    put_first(&mut command, "LD_LIBRARY_PATH", folder.path());
    command.envs(PATH_VARIABLES.map(|variable| (variable, &library)));
    command.env(call_log::FOLDER_VARIABLE, &log_folder);
    command.envs(arguments.emit_scenario.as_ref().map(|_| (call_log::CALLS_VARIABLE, "1")));
    let code = Children::start([command])?.wait()?;
    match write_outputs(arguments, &log_folder) {
        Err(error) if code != 0 => output::note(format_args!("error: {error}")),
        written => written?,
    }
    Ok(code.into())
}
