//! Host memory that other processes of the same user can map.
//!
//! It has no name and is not in `/dev/shm`: a peer opens the owner's descriptor through `/proc`,
//! and the memory goes with its last mapping, however the processes end.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, ptr};

use ringwright_types::{Address, Error, Result};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, fchmod, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

pub struct Mapping {
    address: Address,
    bytes: u64,
    /// Open for as long as others may want to map it.
    file: Option<File>,
}

fn refused(what: &str, error: impl std::fmt::Display) -> Error {
    Error::Driver(format!("cannot {what} shared memory: {error}"))
}

impl Mapping {
    pub fn create(bytes: u64) -> Result<Self> {
        let file = memfd_create("ringwright", MemfdFlags::CLOEXEC)
            .map_err(|error| refused("create", error))?;
        // Pages that were promised and not there would be a bus error later.
        match fchmod(&file, Mode::RUSR | Mode::WUSR)
            .and_then(|()| fallocate(&file, FallocateFlags::empty(), 0, bytes.max(1)))
        {
            Ok(()) => Self::map(file.into(), bytes.max(1)),
            Err(Errno::NOMEM | Errno::NOSPC) => Err(Error::OutOfMemory { requested: bytes }),
            Err(error) => Err(refused("size", error)),
        }
    }

    fn map(file: File, bytes: u64) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing uses, and the advice is for that range.
        let start = unsafe {
            let start = mmap(ptr::null_mut(), bytes as usize, access, MapFlags::SHARED, &file, 0)
                .map_err(|error| refused("map", error))?;
            // A forked data loader would otherwise keep the memory alive.
            let _ = madvise(start, bytes as usize, Advice::LinuxDontFork);
            start
        };
        Ok(Self { address: start.expose_provenance() as Address, bytes, file: Some(file) })
    }

    pub fn key(&self) -> Result<Vec<u8>> {
        let file = self.file.as_ref().ok_or_else(|| refused("export", "it is sealed"))?;
        let inode = file.metadata().map_err(|error| refused("export", error))?.ino();
        let words = [std::process::id().into(), file.as_raw_fd() as u64, inode, self.bytes];
        Ok(bytemuck::cast_slice(&words).to_vec())
    }

    pub fn open(key: &[u8]) -> Result<Self> {
        let [process, descriptor, inode, bytes]: [u64; 4] =
            bytemuck::try_pod_read_unaligned(key)
                .map_err(|_| refused("open", "it was not exported"))?;
        let path = format!("/proc/{process}/fd/{descriptor}");
        // In another process namespace the same numbers lead to some other file.
        let is_it =
            |found: fs::Metadata| found.is_file() && (found.ino(), found.len()) == (inode, bytes);
        let file = match fs::metadata(&path).map(is_it) {
            Ok(true) => File::options().read(true).write(true).open(&path),
            Ok(false) => return Err(refused("open", "its owner is in another process namespace")),
            Err(error) => Err(error),
        };
        let mut mapping = Self::map(file.map_err(|error| refused("open", error))?, bytes)?;
        mapping.seal();
        Ok(mapping)
    }

    pub fn seal(&mut self) {
        self.file = None;
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `map` made this range, and the `Device` contract says that nothing uses it now.
        let _ = unsafe {
            munmap(ptr::with_exposed_provenance_mut(self.address as usize), self.bytes as usize)
        };
    }
}
