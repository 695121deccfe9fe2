//! Builds the stand-ins for NCCL and its driver, and a job that uses them.

use std::path::{Path, PathBuf};
use std::process::Command;

pub struct StandIns(tempfile::TempDir);

impl StandIns {
    /// `version` is that of the profiler interface.
    pub fn build(version: u32, channels: u32) -> Self {
        let built = Self(tempfile::tempdir().unwrap());
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/watching/stand_ins");
        let version = format!("-DVERSION={version}");
        let channels = format!("-DCHANNELS={channels}");
        let programs: [(&str, &str, &[&str]); 4] = [
            ("driver.c", "libcuda.so.1", &["-shared"]),
            (
                "nccl.c",
                "libnccl.so.2",
                &["-shared", "-Wl,-soname,libnccl.so.2", &version, &channels],
            ),
            ("other_plugin.c", "libnccl-profiler-other.so", &["-shared", "-DVERSION=4"]),
            ("job.c", "job", &["libnccl.so.2"]),
        ];
        for (source, output, flags) in programs {
            let mut compiler = Command::new("cc");
            compiler
                .current_dir(built.0.path())
                .args(["-O1", "-Wall", "-Werror", "-fPIC", "-o", output]);
            assert!(compiler.arg(sources.join(source)).args(flags).status().unwrap().success());
        }
        built
    }

    pub fn job(&self) -> PathBuf {
        self.0.path().join("job")
    }

    /// `ringwright watch`, with the stand-ins on the loader's path.
    pub fn watch(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ringwright"));
        command.arg("watch").env("LD_LIBRARY_PATH", self.0.path());
        command
    }
}
