//! Hands file descriptors to other processes of the machine.
//!
//! `/proc` shows neither a dma-buf nor a process of another container, and `pidfd_getfd` needs the
//! right to trace the owner, so they go over a socket. Whoever asks must show the export's random key.

use std::collections::BTreeMap;
use std::io;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Duration;

use parking_lot::Mutex;
use ringwright_types::{Error, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::machine;

const DEADLINE: Duration = Duration::from_secs(10);

/// The socket's name, and the secret.
pub type Key = [[u8; 16]; 2];

static EXPORTED: Mutex<BTreeMap<Key, OwnedFd>> = Mutex::new(BTreeMap::new());

/// It is withdrawn when dropped.
pub struct ExportedFd(pub Key);

fn failure(error: io::Error) -> Error {
    Error::Driver(format!("cannot pass a memory handle between processes: {error}"))
}

fn address(name: [u8; 16]) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("ringwright-{:032x}", u128::from_ne_bytes(name)))
}

/// rustix cannot give the credentials of a caller in another container, whose process id reads as 0.
fn user_of(caller: &UnixStream) -> io::Result<libc::uid_t> {
    let mut credentials = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut bytes = size_of_val(&credentials) as libc::socklen_t;
    // SAFETY: the option has this type, and both pointers outlive the call.
    let status = unsafe {
        libc::getsockopt(
            caller.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut credentials).cast(),
            &raw mut bytes,
        )
    };
    if status == 0 { Ok(credentials.uid) } else { Err(io::Error::last_os_error()) }
}

fn answer(mut caller: UnixStream) -> io::Result<()> {
    // Another user could otherwise keep the thread waiting.
    if user_of(&caller)? != rustix::process::geteuid().as_raw() {
        return Ok(());
    }
    let mut key = Key::default();
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    caller.set_read_timeout(Some(DEADLINE / 10))?;
    caller.read_exact(key.as_flattened_mut())?;
    let exported = EXPORTED.lock();
    let descriptors = [exported.get(&key).ok_or(io::ErrorKind::NotFound)?.as_fd()];
    let mut message = SendAncillaryBuffer::new(&mut room);
    message.push(SendAncillaryMessage::ScmRights(&descriptors));
    Ok(sendmsg(&caller, &[IoSlice::new(&[0])], &mut message, SendFlags::NOSIGNAL).map(drop)?)
}

fn listen() -> Result<[u8; 16]> {
    let name = machine::random()?;
    let listener = address(name).and_then(|at| UnixListener::bind_addr(&at)).map_err(failure)?;
    let serve = move || {
        for caller in listener.incoming() {
            // Accepting fails for as long as the process has no descriptor to spare.
            match caller {
                Ok(caller) => drop(answer(caller)),
                Err(_) => std::thread::sleep(DEADLINE / 100),
            }
        }
    };
    std::thread::Builder::new().name("ringwright-fds".into()).spawn(serve).map_err(failure)?;
    Ok(name)
}

/// A forked child has no thread behind its parent's socket, and starts one of its own.
fn own_name() -> Result<[u8; 16]> {
    static LISTENER: Mutex<Option<(u32, [u8; 16])>> = Mutex::new(None);
    let mut listener = LISTENER.lock();
    match *listener {
        Some((owner, name)) if owner == std::process::id() => Ok(name),
        _ => Ok(listener.insert((std::process::id(), listen()?)).1),
    }
}

impl ExportedFd {
    pub fn new(descriptor: impl AsFd) -> Result<Self> {
        let key = [own_name()?, machine::random()?];
        EXPORTED.lock().insert(key, descriptor.as_fd().try_clone_to_owned().map_err(failure)?);
        Ok(Self(key))
    }
}

impl Drop for ExportedFd {
    fn drop(&mut self) {
        EXPORTED.lock().remove(&self.0);
    }
}

pub fn take(key: Key) -> Result<OwnedFd> {
    let ask = || {
        let mut owner = UnixStream::connect_addr(&address(key[0])?)?;
        owner.set_read_timeout(Some(DEADLINE))?;
        owner.write_all(key.as_flattened())?;
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut message = RecvAncillaryBuffer::new(&mut room);
        rustix::io::retry_on_intr(|| {
            recvmsg(&owner, &mut [IoSliceMut::new(&mut [0])], &mut message, RecvFlags::CMSG_CLOEXEC)
        })?;
        let descriptor = message.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        descriptor.ok_or_else(|| io::Error::other("its owner does not offer it"))
    };
    ask().map_err(failure)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_goes_to_whoever_has_its_key_while_it_is_offered() {
        let (reader, mut writer) = io::pipe().unwrap();
        let exported_fd = ExportedFd::new(reader).unwrap();
        let key = exported_fd.0;
        let mut byte = [0];
        writer.write_all(&[7]).unwrap();
        std::fs::File::from(take(key).unwrap()).read_exact(&mut byte).unwrap();
        assert_eq!(byte, [7]);
        assert!(take([key[0], [0; 16]]).is_err());
        drop(exported_fd);
        assert!(take(key).is_err());
    }
}
