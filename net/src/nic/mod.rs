//! The one interface to all networks: TCP, libfabric and NCCL's net plugins.
//!
//! It has the shape of the plugins', which offer the least: connections go one way, and each send
//! is matched with the receive that was posted in the same order.

mod choice;
mod ofi;
mod plugin;
pub mod tcp;

use std::sync::Arc;

use ringwright_engine::bootstrap::{NetworkKind, NetworkRequest};
use ringwright_engine::hal::{Device, DmaBuf};
use ringwright_engine::topology::NicClass;
use ringwright_os::pci::PciDevice;
use ringwright_types::{Address, Result};

use crate::endpoint::Endpoint;

/// The most transfers that a connection has posted at once.
pub const MAX_POSTED: usize = 16;

/// What a connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    /// Small messages between host memories. A receive may be larger than its message.
    Messages,
    /// Data in any registered memory. A receive has the size of its send.
    Bulk,
}

/// One NIC. Calls on it and on its connections are made one at a time, and none waits for a peer.
pub trait Nic: Send {
    /// What a listener needs to know of a caller.
    fn address(&self) -> Vec<u8>;

    /// Makes the receiving end of a connection, and the handle with which the caller connects.
    fn listen(&mut self, traffic: Traffic, caller: &[u8]) -> Result<(Box<dyn Opening>, Vec<u8>)>;

    /// Makes the sending end.
    fn connect(&mut self, traffic: Traffic, handle: &[u8]) -> Result<Box<dyn Opening>>;

    /// Does the work that its connections have in common.
    fn progress(&mut self) -> Result<()>;
}

/// An end of a connection that is being made.
pub trait Opening: Send {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>>;
}

/// Memory to register.
pub struct MemoryDesc<'a> {
    pub address: Address,
    pub bytes: u64,
    pub is_on_gpu: bool,
    pub dmabuf: Option<&'a DmaBuf>,
}

/// A range of registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub address: Address,
    pub bytes: u64,
    pub is_on_gpu: bool,
    /// What [`Connection::register`] has returned.
    pub registration: u64,
}

/// One end of a connection. Dropping it abandons its transfers.
pub trait Connection: Send {
    /// # Safety
    /// The memory must stay live until it is deregistered.
    unsafe fn register(&mut self, memory: &MemoryDesc) -> Result<u64>;

    fn deregister(&mut self, registration: u64);

    /// Posts a send or a receive. Returns false if it must be tried again.
    ///
    /// # Safety
    /// The buffer must be registered here, and nothing else may write it until it has finished.
    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool>;

    /// Returns the size of the oldest transfer once it has finished. A GPU then sees all that has
    /// been received.
    fn poll(&mut self) -> Result<Option<u64>>;

    /// Whether the connection itself shows when all that a dead peer has sent has been received.
    fn reports_its_end(&self) -> bool;
}

/// The NICs that serve one device.
pub struct Nics {
    pub nics: Vec<Box<dyn Nic>>,
    /// The same for the same NICs in every process of the machine.
    pub id: u64,
    pub class: NicClass,
    /// Bytes a second, over all of them.
    pub rate: f64,
    pub has_gpudirect: bool,
    pub location: Option<PciDevice>,
}

/// Returns `None` if the machine has no NIC of that kind, and none is asked for.
pub fn open(request: &NetworkRequest, own: &Endpoint) -> Result<Option<Nics>> {
    match request.kind {
        NetworkKind::Plugin => plugin::open(request),
        NetworkKind::Libfabric => ofi::open(request, own),
        NetworkKind::Tcp => Ok(Some(tcp::open(own))),
    }
}

/// A variable that is set, and not empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn needs_flush(device: &Arc<dyn Device>) -> bool {
    device.rdma().is_some_and(|rdma| rdma.needs_flush())
}
