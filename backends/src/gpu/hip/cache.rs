//! Compiled kernels on disk. Whatever goes wrong here only costs another compilation.

use std::io::Write;
use std::path::PathBuf;

/// The file for what `inputs` compile to.
pub struct Entry(PathBuf);

impl Entry {
    pub fn new(inputs: &[&str]) -> Option<Self> {
        let variable =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
        let folder =
            variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")))?;
        let digest = blake3::hash(inputs.join("\0").as_bytes()).to_hex();
        Some(Self(folder.join(format!("ringwright/hip-{digest:.16}"))))
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(&self.0).ok()?;
        let (code, check) = bytes.split_last_chunk()?;
        (blake3::hash(code).as_bytes() == check).then(|| code.into())
    }

    /// Ranks that start together each write a file of their own, and rename it.
    pub fn write(&self, code: &[u8]) -> Option<()> {
        let folder = self.0.parent()?;
        std::fs::create_dir_all(folder).ok()?;
        let mut file = tempfile::NamedTempFile::new_in(folder).ok()?;
        file.write_all(&[code, blake3::hash(code).as_bytes()].concat()).ok()?;
        file.persist(&self.0).ok().map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let entry = Entry(folder.path().join("new/entry"));
        assert_eq!((entry.read(), entry.write(b"code")), (None, Some(())));
        assert_eq!(entry.read().unwrap(), b"code");
        std::fs::write(&entry.0, &std::fs::read(&entry.0).unwrap()[1..]).unwrap();
        assert_eq!(entry.read(), None);
    }
}
