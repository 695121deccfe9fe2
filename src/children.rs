//! Processes that the command starts, passes signals on to, and waits for.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use ringwright_text::BadInput;
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
use signal_hook::iterator::Signals;

const POLL: Duration = Duration::from_millis(10);
/// How long the others have to report that one has failed.
const GRACE: Duration = Duration::from_secs(15);

/// Those that are left are killed when this is dropped.
pub struct Children {
    all: Vec<Child>,
    signals: Signals,
}

/// A terminal sends its interrupts to the children too, and a second one means more to many.
fn is_in_the_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(getpgrp()))
}

/// As a shell reports it.
fn code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// `nohup` has a program ignore a signal, which a handler here would undo for the children.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

impl Children {
    pub fn start(commands: impl IntoIterator<Item = Command>) -> Result<Self, BadInput> {
        let passed_on = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
        let signals = Signals::new(passed_on.into_iter().filter(|&signal| !is_ignored(signal)))
            .map_err(|error| BadInput(format!("cannot listen for signals: {error}")))?;
        let mut children = Self { all: Vec::new(), signals };
        for mut command in commands {
            let child = command.spawn();
            let fail = |error| BadInput(format!("cannot run {:?}: {error}", command.get_program()));
            children.all.push(child.map_err(fail)?);
        }
        Ok(children)
    }

    /// The first exit status that is not 0, in the order in which they were started.
    pub fn wait(mut self) -> Result<u8, BadInput> {
        let mut first_failure = None;
        loop {
            let signals: Vec<_> = self.signals.pending().collect();
            let mut codes = Vec::new();
            for child in &mut self.all {
                let status = child.try_wait();
                let fail =
                    |error| BadInput(format!("cannot wait for process {}: {error}", child.id()));
                codes.push(status.map_err(fail)?.map(code));
                let must_forward = |&&signal: &&i32| {
                    ![SIGINT, SIGQUIT].contains(&signal) || !is_in_the_foreground()
                };
                let forwarded =
                    signals.iter().filter(must_forward).filter(|_| codes.last() == Some(&None));
                for signal in forwarded.filter_map(|&signal| Signal::from_named_raw(signal)) {
                    let _ = kill_process(Pid::from_child(child), signal);
                }
            }
            let failure = codes.iter().flatten().copied().find(|&code| code != 0);
            first_failure = first_failure.or(failure.map(|_| Instant::now()));
            if !codes.contains(&None) || first_failure.is_some_and(|at| at.elapsed() > GRACE) {
                return Ok(failure.unwrap_or(0));
            }
            std::thread::sleep(POLL);
        }
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in self.all.iter_mut() {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
