//! The receiving side of a connection, which is read by whoever waits for it.
//!
//! Waking a thread for each frame would take longer than the frame. So a set-up that waits reads for
//! itself, and the connection's own thread stands back for as long as it does.

use std::io;
use std::io::ErrorKind;
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, recv};

use crate::endpoint::ProcessId;
use crate::frame::{Frame, FrameSink};
use crate::liveness::{CHECK_INTERVAL, is_unanswered};
use crate::tx::Socket;

const STANDING_BACK: Duration = Duration::from_micros(500);
const BUFFER_BYTES: usize = 8 << 10;
/// Reads after which a set-up goes back to its own work.
const READS: u32 = 16;

pub struct RxConnection {
    socket: Socket,
    from: ProcessId,
    sink: &'static dyn FrameSink,
    /// `None` once the connection has ended.
    reader: Mutex<Option<Reader>>,
    is_attended: AtomicBool,
}

#[derive(Default)]
struct Reader {
    buffer: Vec<u8>,
    filled: usize,
}

fn read(socket: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match recv(socket, into, RecvFlags::DONTWAIT)?.0 {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}

impl Reader {
    /// Returns whether more may be there.
    fn read(&mut self, connection: &RxConnection) -> io::Result<bool> {
        let socket = &*connection.socket;

        // It grows only with what has arrived, whatever a frame claims.
        if self.filled == self.buffer.len() {
            self.buffer.resize(BUFFER_BYTES.max(2 * self.filled), 0);
        }
        self.filled += read(socket, &mut self.buffer[self.filled..])?;
        let may_go_on = self.filled == self.buffer.len();
        let mut unread = &self.buffer[..self.filled];
        while let Some((frame, after)) = Frame::split(unread)? {
            connection.sink.deliver(connection.from, frame);
            unread = after;
        }
        let kept = self.filled - unread.len()..self.filled;
        self.filled = kept.len();
        self.buffer.copy_within(kept, 0);
        Ok(may_go_on)
    }
}

impl RxConnection {
    pub fn new(socket: Socket, from: ProcessId, sink: &'static dyn FrameSink) -> Self {
        let reader = Mutex::new(Some(Reader::default()));
        Self { socket, from, sink, reader, is_attended: false.into() }
    }

    fn deliver_arrivals(&self, reader: &mut Option<Reader>) {
        for _ in 0..READS {
            match reader.as_mut().map(|reader| reader.read(self)) {
                Some(Ok(true)) => {}
                Some(Err(error))
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    *reader = None;
                    // Wakes the thread, also after a bad frame.
                    self.shut_down(Shutdown::Both);
                }
                _ => return,
            }
        }
    }

    pub fn shut_down(&self, how: Shutdown) {
        // It fails only if the connection has already ended.
        let _ = self.socket.shutdown(how);
    }

    /// Delivers what has arrived. It never waits.
    pub fn progress(&self) {
        self.is_attended.store(true, Ordering::Relaxed);
        if let Some(mut reader) = self.reader.try_lock() {
            self.deliver_arrivals(&mut reader);
        }
    }

    /// The connection's own thread. It returns when the connection has ended.
    pub fn serve(&self) {
        let timeout = CHECK_INTERVAL.try_into().ok();
        let mut last_check = Instant::now();
        let mut check_liveness = || {
            if last_check.elapsed() >= CHECK_INTERVAL {
                last_check = Instant::now();
                if is_unanswered(&self.socket) {
                    self.shut_down(Shutdown::Both);
                }
            }
        };
        loop {
            let _ = poll(&mut [PollFd::new(&**self.socket, PollFlags::IN)], timeout.as_ref());
            check_liveness();
            while self.is_attended.swap(false, Ordering::Relaxed) {
                check_liveness();
                std::thread::sleep(STANDING_BACK);
                if self.reader.try_lock().is_some_and(|reader| reader.is_none()) {
                    return;
                }
            }
            let mut reader = self.reader.lock();
            self.deliver_arrivals(&mut reader);
            if reader.is_none() {
                return;
            }
        }
    }
}
