//! The sending side of a connection, on which sending never waits.
//!
//! What the socket does not take at once is queued for a thread.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::io;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::net::{SendFlags, send};

use crate::frame::Frame;
use crate::process::Unforked;

pub type Socket = Arc<Unforked<TcpStream>>;

#[derive(Default)]
struct State {
    /// `None` until there is a connection.
    socket: Option<Socket>,
    queue: VecDeque<Vec<u8>>,

    /// The thread is started when it is first needed, and most connections never need it.
    has_writer: bool,
    /// Whether bytes that have left the queue are still being written.
    is_writing: bool,
    is_closed: bool,
}

#[derive(Default)]
pub struct TxConnection {
    state: Mutex<State>,
    changed: Condvar,
}

fn write_all(socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

/// The kernel drops these if the process ends while the peer is still sending to it.
fn unsent_bytes(socket: &TcpStream) -> c_int {
    let mut count: c_int = 0;
    // SAFETY: this request writes one `int`, or fails and writes nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCOUTQNSD as _, &raw mut count) };
    count
}

impl TxConnection {
    /// Starts to send on `socket`, unless there already is one.
    pub fn attach(self: &Arc<Self>, socket: &Socket) {
        let mut state = self.state.lock();
        if state.socket.is_none() && !state.is_closed {
            state.socket = Some(socket.clone());
            let waiting = Vec::from(std::mem::take(&mut state.queue)).concat();
            self.send_or_queue(&mut state, &waiting);
        }
    }

    pub fn send(self: &Arc<Self>, frame: &Frame) {
        let bytes = frame.encode();
        self.send_or_queue(&mut self.state.lock(), &bytes);
    }

    fn send_or_queue(self: &Arc<Self>, state: &mut MutexGuard<State>, bytes: &[u8]) {
        let mut sent = 0;
        if let Some(socket) = &state.socket
            && state.queue.is_empty()
            && !state.is_writing
        {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            // An error shows again when the thread tries.
            sent = send(&***socket, bytes, flags).unwrap_or(0);
        }
        if sent == bytes.len() || state.is_closed {
            return;
        }
        state.queue.push_back(bytes[sent..].to_vec());
        if state.socket.is_none() {
            return;
        }
        if !state.has_writer {
            let own = self.clone();
            let thread = std::thread::Builder::new().name("ringwright-send".into());
            state.has_writer = thread.spawn(move || own.write_until_closed()).is_ok();
        }
        if state.has_writer {
            self.changed.notify_one();
        } else {
            // Without a thread, waiting is better than never sending.
            self.write_queue(state);
        }
    }

    fn write_until_closed(&self) {
        let mut state = self.state.lock();
        loop {
            self.write_queue(&mut state);
            if state.is_closed {
                return;
            }
            self.changed.wait(&mut state);
        }
    }

    fn write_queue(&self, state: &mut MutexGuard<State>) {
        while !state.is_writing
            && let Some(socket) = state.socket.clone()
            && let Some(bytes) = state.queue.pop_front()
        {
            state.is_writing = true;
            let written = MutexGuard::unlocked(state, || write_all(&socket, &bytes));
            state.is_writing = false;
            // The receiving side sees the same end, and reports it.
            if written.is_err() {
                **state = State { is_closed: true, ..State::default() };
            }
        }
    }

    /// Whether all that can still be sent has left this machine.
    pub fn is_flushed(&self) -> bool {
        let state = self.state.lock();
        let is_idle = state.queue.is_empty() && !state.is_writing;
        let is_sent = |socket: &Socket| is_idle && unsent_bytes(socket) == 0;
        state.is_closed || state.socket.as_ref().is_some_and(is_sent)
    }

    pub fn close(&self) {
        *self.state.lock() = State { is_closed: true, ..State::default() };
        self.changed.notify_one();
    }
}
