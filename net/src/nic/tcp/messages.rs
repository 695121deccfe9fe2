//! Messages over one socket. Each follows its length, in four bytes.

use std::collections::VecDeque;
use std::io;

use ringwright_os::raw;
use ringwright_types::Result;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::{failure, without_waiting};
use crate::nic::{Buffer, Connection, MemoryDesc};
use crate::tx::Socket;

const READ_BYTES: usize = 32 << 10;

pub struct Sender {
    socket: Socket,
    /// What is left of the latest message. The next is posted only when nothing is.
    unsent: Vec<u8>,
    sizes: VecDeque<u64>,
}

impl Sender {
    pub fn new(socket: Socket) -> Self {
        Self { socket, unsent: Vec::new(), sizes: VecDeque::new() }
    }

    fn send_rest(&mut self) -> Result<()> {
        if !self.unsent.is_empty() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let count = without_waiting(send(&**self.socket, &self.unsent, flags))?;
            self.unsent.drain(..count);
        }
        Ok(())
    }
}

impl Connection for Sender {
    unsafe fn register(&mut self, _: &MemoryDesc) -> Result<u64> {
        Ok(0)
    }

    fn deregister(&mut self, _: u64) {}

    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool> {
        self.send_rest()?;
        if !self.unsent.is_empty() {
            return Ok(false);
        }
        self.unsent.extend((buffer.bytes as u32).to_le_bytes());
        // SAFETY: as the caller promises.
        self.unsent.extend(unsafe { raw::bytes(buffer.address, buffer.bytes) });
        self.sizes.push_back(buffer.bytes);
        self.send_rest().map(|()| true)
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        self.send_rest()?;
        let is_finished = self.sizes.len() > usize::from(!self.unsent.is_empty());
        Ok(self.sizes.pop_front_if(|_| is_finished))
    }

    fn reports_its_end(&self) -> bool {
        true
    }
}

pub struct Receiver {
    socket: Socket,
    /// What has been read and not handed on. One read often brings several messages.
    arrived: Vec<u8>,
    posted: VecDeque<Buffer>,
}

impl Receiver {
    pub fn new(socket: Socket) -> Self {
        Self { socket, arrived: Vec::new(), posted: VecDeque::new() }
    }

    fn take_message(&mut self, buffer: Buffer) -> Result<Option<u64>> {
        let Some((length, rest)) = self.arrived.split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*length) as usize;
        if length as u64 > buffer.bytes {
            return Err(failure(io::ErrorKind::InvalidData.into()));
        }
        let Some(message) = rest.get(..length) else { return Ok(None) };
        // SAFETY: the buffer has been posted, and has room.
        unsafe { raw::write(buffer.address, message) };
        self.arrived.drain(..size_of::<u32>() + length);
        self.posted.pop_front();
        Ok(Some(length as u64))
    }
}

impl Connection for Receiver {
    unsafe fn register(&mut self, _: &MemoryDesc) -> Result<u64> {
        Ok(0)
    }

    fn deregister(&mut self, _: u64) {}

    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool> {
        self.posted.push_back(buffer);
        Ok(true)
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        let Some(&buffer) = self.posted.front() else { return Ok(None) };
        if let Some(length) = self.take_message(buffer)? {
            return Ok(Some(length));
        }
        self.arrived.reserve(READ_BYTES);
        let room = rustix::buffer::spare_capacity(&mut self.arrived);
        without_waiting(recv(&**self.socket, room, RecvFlags::DONTWAIT).map(|(count, _)| count))?;
        self.take_message(buffer)
    }

    fn reports_its_end(&self) -> bool {
        true
    }
}
