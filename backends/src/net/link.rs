//! A connection to another process, on which sending never waits.
//!
//! What the socket does not take at once is queued for a thread. Plans bound that by their windows.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::net::{SendAncillaryBuffer, SendFlags, send, sendmsg};

use super::endpoint::Endpoint;
use super::frame::Frame;
use super::handshake;
use super::process::Unforked;

/// For a process that neither answers nor refuses.
const CONNECT_DEADLINE: Duration = Duration::from_secs(60);

/// Copying this much is quicker than a system call.
const MAX_HELD: usize = 32 << 10;

#[derive(Default)]
struct State {
    /// `None` while it is being connected, and while the thread writes.
    socket: Option<Unforked<TcpStream>>,
    queue: VecDeque<Vec<u8>>,
    /// Frames that go with the next.
    held: Vec<u8>,
    is_closed: bool,
}

#[derive(Default)]
pub struct Link {
    state: Mutex<State>,
    changed: Condvar,
}

fn connect(to: &Endpoint) -> io::Result<TcpStream> {
    let start = Instant::now();
    loop {
        match handshake::connect(&to.addresses, to.secret) {
            Err(error)
                if error.kind() != ErrorKind::ConnectionRefused
                    && start.elapsed() < CONNECT_DEADLINE =>
            {
                std::thread::sleep(Duration::from_millis(200));
            }
            result => return result,
        }
    }
}

fn write_all(socket: &TcpStream, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| send(socket, bytes, SendFlags::NOSIGNAL))?..];
    }
    Ok(())
}

impl Link {
    /// `on_failure` is called from the link's thread.
    pub fn open(
        from: &Endpoint,
        to: Endpoint,
        on_failure: impl FnOnce(io::Error) + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let link = Arc::new(Self::default());
        link.send(&Frame::Hello(from.clone()), &[]);
        let own = link.clone();
        let work = move || {
            if let Err(error) = connect(&to).and_then(|socket| own.write_queue(socket)) {
                own.close();
                on_failure(error);
            }
        };
        std::thread::Builder::new().name("ringwright-send".into()).spawn(work).map(|_| link)
    }

    fn write_queue(&self, socket: TcpStream) -> io::Result<()> {
        let mut state = self.state.lock();
        state.socket = Some(Unforked::new(socket));
        while !state.is_closed {
            if let Some(bytes) = state.queue.pop_front() {
                let socket = state.socket.take().ok_or(ErrorKind::NotConnected)?;
                MutexGuard::unlocked(&mut state, || write_all(&socket, &bytes))?;
                state.socket = Some(socket);
            } else {
                self.changed.notify_all();
                self.changed.wait(&mut state);
            }
        }
        Ok(())
    }

    pub fn send(&self, frame: &Frame, payload: &[u8]) {
        let (head, state) = (frame.head(payload.len()), &mut *self.state.lock());
        let mut parts = [&state.held, &head, payload].map(IoSlice::new);
        let (mut parts, flags) = (&mut parts[..], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        let socket = state.socket.as_deref().filter(|_| state.queue.is_empty());
        // An error shows again when the thread tries.
        let sent = socket.and_then(|socket| {
            sendmsg(socket, parts, &mut SendAncillaryBuffer::default(), flags).ok()
        });
        IoSlice::advance_slices(&mut parts, sent.unwrap_or(0));
        if !parts.is_empty() && !state.is_closed {
            state.queue.push_back(parts.iter().map(|part| &**part).collect::<Vec<_>>().concat());
            self.changed.notify_all();
        }
        state.held.clear();
    }

    /// For a frame that is of no use before the next.
    pub fn send_with_next(&self, frame: &Frame, payload: &[u8]) {
        let mut state = self.state.lock();
        if state.held.len() + payload.len() > MAX_HELD {
            drop(state);
            return self.send(frame, payload);
        }
        state.held.extend(frame.head(payload.len()));
        state.held.extend(payload);
    }

    /// Waits until the socket has taken everything.
    pub fn flush(&self, deadline: Instant) {
        let is_busy = |state: &mut State| {
            !state.is_closed && (state.socket.is_none() || !state.queue.is_empty())
        };
        self.changed.wait_while_until(&mut self.state.lock(), is_busy, deadline);
    }

    pub fn close(&self) {
        *self.state.lock() = State { is_closed: true, ..State::default() };
        self.changed.notify_all();
    }
}
