//! Ringwright's `libnccl.so.2`, which the command carries within itself.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use ringwright_text::BadInput;
use rustix::fs::StatVfsMountFlags;
use tempfile::TempDir;

static BYTES: &[u8] = ringwright_nccl_embed::library_bytes!();

/// A folder that only this user can enter, and the library in it.
pub fn unpack() -> Result<(TempDir, PathBuf), BadInput> {
    let parent = std::path::absolute(std::env::temp_dir()).unwrap_or_default();
    let fail = |cause: &dyn std::fmt::Display| {
        BadInput(format!(
            "cannot put the library in {parent:?}: {cause}; set TMPDIR to another folder"
        ))
    };
    if parent.to_string_lossy().contains([' ', ':']) {
        return Err(fail(&"LD_PRELOAD takes no space or colon"));
    }
    if rustix::fs::statvfs(&parent)
        .is_ok_and(|disk| disk.f_flag.contains(StatVfsMountFlags::NOEXEC))
    {
        return Err(fail(&"it is mounted noexec"));
    }
    let mut builder = tempfile::Builder::new();
    builder.prefix("ringwright-exec-").permissions(Permissions::from_mode(0o700));
    let folder = builder.tempdir_in(&parent).map_err(|error| fail(&error))?;
    let library = folder.path().join("libnccl.so.2");
    std::fs::write(&library, BYTES).map_err(|error| fail(&error))?;
    Ok((folder, library))
}
