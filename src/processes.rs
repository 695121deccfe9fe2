//! The `--processes` flag, with which the command is its own launcher on one machine.

use std::net::TcpListener;
use std::process::Command;

use clap::value_parser;
use ringwright_runner::LocalDevices;
use ringwright_runtime::{Backend, Launcher};
use ringwright_text::BadInput;
use rustix::process::{Signal, set_parent_process_death_signal};
use signal_hook::consts::SIGINT;
use signal_hook::low_level::emulate_default_handler;

use crate::children::Children;

const INTERFACES: &str = "RINGWRIGHT_SOCKET_IFNAME";
/// Set in the processes that the command has started.
const MARK: &str = "RINGWRIGHT_IS_CHILD";

#[derive(clap::Args)]
pub struct Processes {
    /// Divide the ranks among this many processes [default: a launcher's, or 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=256))]
    processes: Option<u32>,
}

pub enum Role {
    /// It has ranks of its own, alone or among a launcher's processes.
    Worker(Option<Launcher>),
    /// It is to start this many that have.
    Parent(u32),
}

impl Processes {
    pub fn role(&self) -> Result<Role, BadInput> {
        if std::env::var_os(MARK).is_some() {
            let _ = set_parent_process_death_signal(Some(Signal::KILL));
        }
        match (Launcher::from_env()?.filter(|launcher| launcher.ranks > 1), self.processes) {
            (Some(launcher), Some(asked)) if launcher.ranks != asked => Err(BadInput(format!(
                "--processes is {asked}, but a launcher has started {}",
                launcher.ranks
            ))),
            (None, Some(asked @ 2..)) => Ok(Role::Parent(asked)),
            (launcher, _) => Ok(Role::Worker(launcher)),
        }
    }
}

impl Role {
    pub fn processes(&self) -> u32 {
        match self {
            Self::Worker(launcher) => launcher.as_ref().map_or(1, |launcher| launcher.ranks),
            Self::Parent(processes) => *processes,
        }
    }
}

/// Runs this same command in each process, and says whether all was well.
pub fn launch(processes: u32, ranks: u32, backend: Backend) -> Result<bool, BadInput> {
    LocalDevices::share(ranks, processes)?;
    backend.device_count()?;
    let fail = |error: &dyn std::fmt::Display| BadInput(format!("cannot start processes: {error}"));
    let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr());
    let address = address.map_err(|e| fail(&e))?;
    let program = std::env::current_exe().map_err(|e| fail(&e))?;
    let secret = [getrandom::u64().map_err(|e| fail(&e))?, getrandom::u64().map_err(|e| fail(&e))?];
    let command = |rank: u32| {
        let mut command = Command::new(&program);
        command.args(std::env::args_os().skip(1)).env(MARK, "1").env(INTERFACES, "=lo");
        let launcher = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", processes)];
        command.envs(launcher.map(|(name, number)| (name, number.to_string())));
        command.env("RINGWRIGHT_ADDRESS", address.to_string());
        command.env("RINGWRIGHT_SECRET", format!("{secret:x?}"));
        command
    };
    match Children::start((0..processes).map(command))?.wait()? {
        2 => Err(BadInput("a process could not run its ranks".into())),
        // A shell only stops its own script if the command has died of the interrupt.
        130 => emulate_default_handler(SIGINT).map(|()| false).map_err(|error| fail(&error)),
        code => Ok(code == 0),
    }
}
