//! Running a probe where its crash or its hang harms nothing.

use std::io::Read;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

/// Enough for a driver to start and to compile the kernels.
pub const DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum ProbeError {
    Failed(String),
    Hung(Duration),
}

impl std::fmt::Display for ProbeError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Failed(cause) => f.write_str(cause),
            Self::Hung(deadline) => write!(f, "no answer within {} s", deadline.as_secs()),
        }
    }
}

/// What the probe has printed.
pub fn probe(arguments: &[&str], deadline: Duration) -> Result<String, ProbeError> {
    let program = std::env::current_exe().map_err(|error| ProbeError::Failed(error.to_string()))?;
    run(Command::new(program).args(["doctor", "--probe"]).args(arguments), deadline)
}

pub fn run(command: &mut Command, deadline: Duration) -> Result<String, ProbeError> {
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
    let mut child =
        spawned.map_err(|error| ProbeError::Failed(format!("cannot start a process: {error}")))?;
    let (sender, receiver) = mpsc::channel();
    let stdout = child.stdout.take();
    let start = Instant::now();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        if let Some(stdout) = stdout {
            let _ = stdout.take(1 << 16).read_to_end(&mut bytes);
        }
        sender.send(String::from_utf8_lossy(&bytes).trim().to_owned())
    });
    let text = receiver.recv_timeout(deadline).unwrap_or_default();
    while start.elapsed() < deadline {
        match child.try_wait() {
            Ok(Some(status)) if status.success() => return Ok(text),
            Ok(Some(status)) if text.is_empty() => {
                return Err(ProbeError::Failed(format!("it ended with {status}")));
            }
            Ok(Some(_)) | Err(_) => return Err(ProbeError::Failed(text)),
            Ok(None) => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    // One that is stuck in the driver may not even die, so it is not waited for.
    let _ = child.kill();
    Err(ProbeError::Hung(deadline))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_that_hangs_or_crashes_is_reported() {
        let shell = |script, deadline| run(Command::new("sh").args(["-c", script]), deadline);
        assert_eq!(shell("echo fine", DEADLINE), Ok("fine".into()));
        assert_eq!(
            shell("echo broken; exit 1", DEADLINE),
            Err(ProbeError::Failed("broken".into()))
        );
        assert!(shell("kill -9 $$", DEADLINE).unwrap_err().to_string().contains("SIGKILL"));
        let short = Duration::from_millis(100);
        assert_eq!(shell("exec sleep 60", short), Err(ProbeError::Hung(short)));
    }
}
