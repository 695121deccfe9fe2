//! Host memory that other processes of the same user can map.
//!
//! It has no name and is not in `/dev/shm`: a peer gets the owner's descriptor, and the memory goes
//! with its last mapping, however the processes end.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::{fs, ptr};

use bytemuck::{Pod, Zeroable};
use ringwright_types::{Address, Error, Result};
use rustix::fs::{FallocateFlags, MemfdFlags, Mode, fallocate, fchmod, memfd_create};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

use crate::descriptors::{self, ExportedFd};

pub struct Mapping {
    address: Address,
    bytes: u64,
    /// It is kept for as long as others may want to map it.
    export: Option<(File, ExportedFd)>,
}

/// How another process finds a mapping.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Key {
    process: u64,
    descriptor: u64,
    inode: u64,
    bytes: u64,
    /// For a process that cannot see the owner in `/proc`.
    over_socket: descriptors::Key,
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
            Ok(()) => {
                let file = File::from(file);
                let mut mapping = Self::map(&file, bytes.max(1))?;
                let exported = ExportedFd::new(&file)?;
                mapping.export = Some((file, exported));
                Ok(mapping)
            }
            Err(Errno::NOMEM | Errno::NOSPC) => Err(Error::OutOfMemory { requested: bytes }),
            Err(error) => Err(refused("size", error)),
        }
    }

    fn map(file: &File, bytes: u64) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an address that nothing uses, and the advice is for that range.
        let start = unsafe {
            let start = mmap(ptr::null_mut(), bytes as usize, access, MapFlags::SHARED, file, 0)
                .map_err(|error| refused("map", error))?;
            // A forked data loader would otherwise keep the memory alive.
            let _ = madvise(start, bytes as usize, Advice::LinuxDontFork);
            start
        };
        Ok(Self { address: start.expose_provenance() as Address, bytes, export: None })
    }

    pub fn key(&self) -> Result<Vec<u8>> {
        let (file, exported) =
            self.export.as_ref().ok_or_else(|| refused("export", "it is sealed"))?;
        let key = Key {
            process: std::process::id().into(),
            descriptor: file.as_raw_fd() as u64,
            inode: file.metadata().map_err(|error| refused("export", error))?.ino(),
            bytes: self.bytes,
            over_socket: exported.0,
        };
        Ok(bytemuck::bytes_of(&key).to_vec())
    }

    pub fn open(key: &[u8]) -> Result<Self> {
        let key: Key = bytemuck::try_pod_read_unaligned(key)
            .map_err(|_| refused("open", "it was not exported"))?;
        let path = format!("/proc/{}/fd/{}", key.process, key.descriptor);
        // In another process namespace the same numbers lead to some other file, or to none.
        let is_it = |found: fs::Metadata| {
            found.is_file() && (found.ino(), found.len()) == (key.inode, key.bytes)
        };
        let file = if fs::metadata(&path).is_ok_and(is_it) {
            File::options()
                .read(true)
                .write(true)
                .open(&path)
                .map_err(|error| refused("open", error))?
        } else {
            descriptors::take(key.over_socket)?.into()
        };
        Self::map(&file, key.bytes)
    }

    pub fn seal(&mut self) {
        self.export = None;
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
