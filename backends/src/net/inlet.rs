//! A connection from another process, which is read by whoever waits for it.
//!
//! Waking a thread for each message would take longer than the message. So a lane that waits reads
//! for itself, and the connection's own thread stands back for as long as lanes do.

use std::io::{self, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use ringwright_engine::{Address, Rank};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvFlags, recv};

use super::frame::{Frame, Key};
use super::switchboard::Switchboard;

const STANDING_BACK: Duration = Duration::from_micros(500);
/// Larger puts are mostly read straight into their place.
const BUFFER_BYTES: usize = 8 << 10;
/// Reads after which a lane goes back to its own work.
const READS: u32 = 16;

pub struct Inlet {
    socket: TcpStream,
    from: u64,
    /// `None` once the connection has ended.
    reader: Mutex<Option<Reader>>,
    is_attended: AtomicBool,
}

#[derive(Default)]
struct Reader {
    buffer: Vec<u8>,
    filled: usize,
    /// Where the rest of a put belongs.
    rest: Option<((Key, Rank), Range<Address>)>,
}

fn read(socket: &TcpStream, into: &mut [u8]) -> io::Result<usize> {
    match recv(socket, into, RecvFlags::DONTWAIT)?.0 {
        0 => Err(ErrorKind::UnexpectedEof.into()),
        count => Ok(count),
    }
}

impl Reader {
    /// Returns whether more may be there.
    fn read(&mut self, inlet: &Inlet, board: &'static Switchboard) -> io::Result<bool> {
        if let Some((to, rest)) = &mut self.rest {
            let unwanted = (rest.end - rest.start).min(self.buffer.len() as u64) as usize;
            let wanted =
                board.terminals.fill(*to, rest.clone(), |place| read(&inlet.socket, place));
            rest.start +=
                wanted.unwrap_or_else(|| read(&inlet.socket, &mut self.buffer[..unwanted]))? as u64;
            self.rest.take_if(|(_, rest)| rest.is_empty());
            return Ok(true);
        }
        // It grows only with what has arrived, whatever a frame claims.
        let full = self.filled == self.buffer.len();
        self.buffer
            .resize(if full { BUFFER_BYTES.max(2 * self.filled) } else { self.buffer.len() }, 0);
        self.filled += read(&inlet.socket, &mut self.buffer[self.filled..])?;
        let (may_go_on, mut unread) =
            (self.filled == self.buffer.len(), &self.buffer[..self.filled]);
        while let Some((frame, length, after)) = Frame::split(unread)? {
            let (payload, after) = after.split_at(length.min(after.len()));
            match frame {
                _ if payload.len() == length => {}
                Frame::Put { key, rank, address, is_words: false } => {
                    let [start, end] =
                        [payload.len(), length].map(|bytes| address.saturating_add(bytes as u64));
                    self.rest = (start < end).then_some(((key, rank), start..end));
                }
                _ => break,
            }
            board.deliver(inlet.from, frame, payload);
            unread = after;
        }
        let kept = self.filled - unread.len()..self.filled;
        self.filled = kept.len();
        self.buffer.copy_within(kept, 0);
        Ok(may_go_on)
    }
}

impl Inlet {
    pub fn new(socket: TcpStream, from: u64) -> Self {
        Self {
            socket,
            from,
            reader: Mutex::new(Some(Reader::default())),
            is_attended: false.into(),
        }
    }

    fn deliver_arrivals(&self, reader: &mut Option<Reader>, board: &'static Switchboard) {
        for _ in 0..READS {
            match reader.as_mut().map(|reader| reader.read(self, board)) {
                Some(Ok(true)) => {}
                Some(Err(error))
                    if !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
                {
                    *reader = None;
                    // Wakes the thread, also after a bad frame.
                    let _ = self.socket.shutdown(Shutdown::Read);
                }
                _ => return,
            }
        }
    }

    /// Delivers what has arrived. It never waits.
    pub fn attend(&self, board: &'static Switchboard) {
        self.is_attended.store(true, Ordering::Relaxed);
        self.reader
            .try_lock()
            .into_iter()
            .for_each(|mut reader| self.deliver_arrivals(&mut reader, board));
    }

    /// The connection's own thread. It returns when the connection has ended.
    pub fn serve(&self, board: &'static Switchboard) {
        loop {
            let _ = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], None);
            while self.is_attended.swap(false, Ordering::Relaxed) {
                std::thread::sleep(STANDING_BACK);
                if self.reader.try_lock().is_some_and(|reader| reader.is_none()) {
                    return;
                }
            }
            let mut reader = self.reader.lock();
            self.deliver_arrivals(&mut reader, board);
            if reader.is_none() {
                return;
            }
        }
    }
}
