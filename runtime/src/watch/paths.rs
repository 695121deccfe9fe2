//! Where this process writes its dump and its call log.

use std::path::PathBuf;
use std::sync::LazyLock;

pub const DUMP_VARIABLE: &str = "RINGWRIGHT_DUMP_DIR";

pub static DUMP_FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    std::env::var_os(DUMP_VARIABLE).filter(|value| !value.is_empty()).map(PathBuf::from)
});

/// A name that no other process has, on any machine.
pub fn file_stem() -> String {
    format!("{}-{}", ringwright_os::machine::host_name().replace('/', "_"), std::process::id())
}
