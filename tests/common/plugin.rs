//! Builds the net plugin that stands in for a NIC.

use std::io::Write;
use std::process::{Command, Stdio};

use tempfile::TempDir;

/// The file lasts as long as this does.
pub struct CopyPlugin(TempDir);

impl CopyPlugin {
    /// `version` is that of NCCL's interface.
    pub fn build(version: u32) -> Self {
        let plugin = Self(tempfile::tempdir().unwrap());
        let mut compiler = Command::new("cc")
            .args(["-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-xc", "-", "-o", &plugin.path()])
            .arg(format!("-DVERSION={version}"))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        compiler.stdin.take().unwrap().write_all(include_bytes!("copy_plugin.c")).unwrap();
        assert!(compiler.wait().unwrap().success());
        plugin
    }

    pub fn path(&self) -> String {
        self.0.path().join("libnccl-net-copy.so").display().to_string()
    }
}
