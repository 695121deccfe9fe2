//! A net plugin's NIC and its connections.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::os::fd::AsRawFd;
use std::ptr::{self, null_mut};

use ringwright_os::raw;
use ringwright_types::{Error, Result};

use super::abi::{GPU_MEMORY, HANDLE_BYTES, HOST_MEMORY, Object, Plugin};
use crate::nic::{Buffer, Connection, MemoryDesc, Nic, Opening, Traffic};

#[derive(Clone, Copy)]
pub struct PluginNic {
    pub plugin: &'static Plugin,
    pub number: c_int,
    pub takes_dmabuf: bool,
    pub needs_flush: bool,
}

/// One of the plugin's own objects.
#[derive(Clone, Copy)]
struct Handle(Object);

// SAFETY: a plugin's objects belong to no thread.
unsafe impl Send for Handle {}

struct Listening {
    nic: PluginNic,
    listener: Handle,
}

struct Calling {
    nic: PluginNic,
    handle: Box<[u8; HANDLE_BYTES]>,
}

impl Nic for PluginNic {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn listen(&mut self, _: Traffic, _: &[u8]) -> Result<(Box<dyn Opening>, Vec<u8>)> {
        let mut handle = Box::new([0; HANDLE_BYTES]);
        let listener = Handle(self.plugin.listen(self.number, &mut handle)?);
        Ok((Box::new(Listening { nic: *self, listener }), handle.to_vec()))
    }

    fn connect(&mut self, _: Traffic, handle: &[u8]) -> Result<Box<dyn Opening>> {
        let handle = handle.to_vec().into_boxed_slice().try_into();
        let handle = handle.map_err(|_| Error::Unavailable("a peer has another network".into()))?;
        Ok(Box::new(Calling { nic: *self, handle }))
    }

    fn progress(&mut self) -> Result<()> {
        Ok(())
    }
}

impl Opening for Listening {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let plugin = self.nic.plugin;
        let mut receiver = null_mut();
        let mut for_kernels = null_mut();
        // SAFETY: the listener is open, and the plugin writes to the two locals.
        let status = unsafe {
            (plugin.table.accept)(self.listener.0, &raw mut receiver, &raw mut for_kernels)
        };
        plugin.check("accepting", status)?;
        Ok(PluginConnection::of(self.nic, receiver, false))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        // SAFETY: the listener is open. Its connection outlives it.
        unsafe { (self.nic.plugin.table.close_listener)(self.listener.0) };
    }
}

impl Opening for Calling {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        let sender = self.nic.plugin.connect(self.nic.number, &mut self.handle)?;
        Ok(PluginConnection::of(self.nic, sender, true))
    }
}

struct Transfer {
    request: Handle,
    buffer: Buffer,
    /// It is set once the data has arrived, while the request is that of a flush.
    received: Option<u64>,
}

struct PluginConnection {
    nic: PluginNic,
    connection: Handle,
    is_sender: bool,
    transfers: VecDeque<Transfer>,
}

fn registration_of(buffer: &Buffer) -> Object {
    ptr::with_exposed_provenance_mut(buffer.registration as usize)
}

impl PluginConnection {
    fn of(nic: PluginNic, connection: Object, is_sender: bool) -> Option<Box<dyn Connection>> {
        if connection.is_null() {
            return None;
        }
        let connection = Handle(connection);
        Some(Box::new(Self { nic, connection, is_sender, transfers: VecDeque::new() }))
    }

    /// Makes a GPU see what has been received. Returns the request, or null if there is no need.
    fn flush(&self, buffer: &Buffer, bytes: u64) -> Result<Object> {
        let plugin = self.nic.plugin;
        let mut data: Object = raw::pointer(buffer.address).cast();
        let mut size = bytes as c_int;
        let mut registration = registration_of(buffer);
        let mut request = null_mut();
        // SAFETY: the range is that of a receive which has just finished.
        let status = unsafe {
            (plugin.table.flush)(
                self.connection.0,
                1,
                &raw mut data,
                &raw mut size,
                &raw mut registration,
                &raw mut request,
            )
        };
        plugin.check("flushing", status).map(|()| request)
    }
}

impl Connection for PluginConnection {
    unsafe fn register(&mut self, memory: &MemoryDesc) -> Result<u64> {
        let plugin = self.nic.plugin;
        let connection = self.connection.0;
        let mut registration = null_mut();
        let out = &raw mut registration;
        let by_dmabuf = plugin.table.register_dmabuf.filter(|_| self.nic.takes_dmabuf);
        // SAFETY: as the caller promises. A dma-buf covers the memory.
        let status = unsafe {
            if let Some((register, dmabuf)) = by_dmabuf.zip(memory.dmabuf) {
                let start = raw::pointer(dmabuf.range.start).cast();
                let bytes = (dmabuf.range.end - dmabuf.range.start) as usize;
                register(
                    connection,
                    start,
                    bytes,
                    GPU_MEMORY,
                    0,
                    dmabuf.descriptor.as_raw_fd(),
                    out,
                )
            } else {
                let kind = if memory.is_on_gpu { GPU_MEMORY } else { HOST_MEMORY };
                let start = raw::pointer(memory.address).cast();
                (plugin.table.register)(connection, start, memory.bytes as usize, kind, out)
            }
        };
        plugin.check("registering memory", status)?;
        Ok(registration.expose_provenance() as u64)
    }

    fn deregister(&mut self, registration: u64) {
        let registration = ptr::with_exposed_provenance_mut(registration as usize);
        // SAFETY: the registration is this connection's.
        unsafe { (self.nic.plugin.table.deregister)(self.connection.0, registration) };
    }

    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool> {
        let plugin = self.nic.plugin;
        let data = raw::pointer(buffer.address).cast();
        let bytes = buffer.bytes as usize;
        // SAFETY: as the caller promises.
        let request = unsafe {
            if self.is_sender {
                plugin.send(self.connection.0, data, bytes, registration_of(&buffer))?
            } else {
                plugin.receive(self.connection.0, data, bytes, registration_of(&buffer))?
            }
        };
        if !request.is_null() {
            self.transfers.push_back(Transfer { request: Handle(request), buffer, received: None });
        }
        Ok(!request.is_null())
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        let plugin = self.nic.plugin;
        let Some(&Transfer { request, buffer, received }) = self.transfers.front() else {
            return Ok(None);
        };
        let mut is_done = 0;
        // Some plugins write a size for each receive that a request could have had.
        let mut sizes = [0; 8];
        // SAFETY: the request has not finished, and the plugin writes to the two locals.
        let status =
            unsafe { (plugin.table.test)(request.0, &raw mut is_done, sizes.as_mut_ptr()) };
        plugin.check("a transfer", status)?;
        if is_done == 0 {
            return Ok(None);
        }
        let bytes = received.unwrap_or(sizes[0] as u64);
        if received.is_none() && !self.is_sender && buffer.is_on_gpu && self.nic.needs_flush {
            let request = self.flush(&buffer, bytes)?;
            if !request.is_null() {
                self.transfers[0] =
                    Transfer { request: Handle(request), buffer, received: Some(bytes) };
                return Ok(None);
            }
        }
        self.transfers.pop_front();
        Ok(Some(bytes))
    }

    fn reports_its_end(&self) -> bool {
        false
    }
}

impl Drop for PluginConnection {
    fn drop(&mut self) {
        // aws-ofi-nccl would abort its endpoint, and with it the connections to all other peers.
        if !self.transfers.is_empty() {
            return;
        }
        let table = self.nic.plugin.table;
        let close = if self.is_sender { table.close_sender } else { table.close_receiver };
        // SAFETY: the connection is open, and is closed once.
        unsafe { close(self.connection.0) };
    }
}
