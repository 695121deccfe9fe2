//! Memory that the network reads and writes, and its registration with each connection.

use std::ops::Range;
use std::sync::Arc;

use ringwright_engine::hal::DmaBuf;
use ringwright_engine::protocol::NetRegion;
use ringwright_types::{Address, Result};
use rustc_hash::FxHashMap;

use crate::nic::{Buffer, Connection, MAX_POSTED, MemoryDesc};

/// Whoever holds one keeps the memory alive.
pub struct Memory {
    pub region: NetRegion,
    pub dmabuf: Option<DmaBuf>,
}

/// A part of a [`Memory`].
#[derive(Clone)]
pub struct Span {
    pub memory: Arc<Memory>,
    pub address: Address,
    pub bytes: u64,
}

impl Memory {
    /// Host memory of the proxy's own. It is whole pages, as some plugins need.
    pub fn allocate(bytes: usize) -> Arc<Self> {
        let page = ringwright_os::machine::page_bytes();
        let bytes = (bytes as u64).next_multiple_of(page);
        let mut owner = vec![0u8; (bytes + page) as usize];
        let start = (owner.as_mut_ptr().expose_provenance() as Address).next_multiple_of(page);
        let region =
            NetRegion { range: start..start + bytes, is_on_gpu: false, owner: Arc::new(owner) };
        Arc::new(Self { region, dmabuf: None })
    }

    pub fn range(&self) -> &Range<Address> {
        &self.region.range
    }

    /// Returns `None` if that reaches beyond the memory.
    pub fn span(self: &Arc<Self>, offset: u64, bytes: u64) -> Option<Span> {
        let address = self.range().start.checked_add(offset)?;
        let is_inside = address.checked_add(bytes)? <= self.range().end;
        is_inside.then(|| Span { memory: self.clone(), address, bytes })
    }
}

/// A connection that registers memory when it first uses it.
pub struct Registered {
    connection: Box<dyn Connection>,
    /// By the first address of the memory.
    registrations: FxHashMap<Address, u64>,
    posted: usize,
}

impl Registered {
    pub fn new(connection: Box<dyn Connection>) -> Self {
        Self { connection, registrations: FxHashMap::default(), posted: 0 }
    }

    pub fn register(&mut self, memory: &Memory) -> Result<u64> {
        let Range { start, end } = *memory.range();
        if let Some(&known) = self.registrations.get(&start) {
            return Ok(known);
        }
        let desc = MemoryDesc {
            address: start,
            bytes: end - start,
            is_on_gpu: memory.region.is_on_gpu,
            dmabuf: memory.dmabuf.as_ref(),
        };
        // SAFETY: the proxy calls `deregister` or drops the connection before it frees memory.
        let registration = unsafe { self.connection.register(&desc) }?;
        self.registrations.insert(start, registration);
        Ok(registration)
    }

    pub fn deregister(&mut self, memory: &Memory) {
        if let Some(registration) = self.registrations.remove(&memory.range().start) {
            self.connection.deregister(registration);
        }
    }

    /// Returns false if it must be tried again. The caller keeps the span until it has finished.
    pub fn post(&mut self, span: &Span) -> Result<bool> {
        if self.posted == MAX_POSTED {
            return Ok(false);
        }
        let buffer = Buffer {
            address: span.address,
            bytes: span.bytes,
            is_on_gpu: span.memory.region.is_on_gpu,
            registration: self.register(&span.memory)?,
        };
        // SAFETY: the span is registered, and the protocol gives it to this transfer alone.
        let is_posted = unsafe { self.connection.post(buffer) }?;
        self.posted += usize::from(is_posted);
        Ok(is_posted)
    }

    pub fn poll(&mut self) -> Result<Option<u64>> {
        let finished = self.connection.poll()?;
        self.posted -= usize::from(finished.is_some());
        Ok(finished)
    }

    /// The transfers that have been posted and have not finished.
    pub fn posted(&self) -> usize {
        self.posted
    }

    pub fn reports_its_end(&self) -> bool {
        self.connection.reports_its_end()
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        for (_, registration) in self.registrations.drain() {
            self.connection.deregister(registration);
        }
    }
}
