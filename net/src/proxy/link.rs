//! What both ends of a link have. A link carries one proxy's records to another over one NIC.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwright_types::{Error, Result};

use super::memory::{Memory, Registered, Span};
use super::record::MESSAGE_BYTES;
use crate::nic::{Opening, Traffic};

/// The messages that may be on their way at once.
pub const MESSAGES: usize = 4;
/// The connections of a link, in the order of their handles.
pub const TRAFFICS: [Traffic; 2] = [Traffic::Messages, Traffic::Bulk];
/// A provider that cannot connect may never say so, and only keep asking for another try.
const OPENING_DEADLINE: Duration = Duration::from_secs(60);

pub struct Connections {
    pub messages: Registered,
    pub bulk: Registered,
}

pub struct Link {
    openings: [Option<Box<dyn Opening>>; 2],
    opened: [Option<Registered>; 2],
    connections: Option<Connections>,
    /// The buffers of its messages.
    ring: Arc<Memory>,
    created: Instant,
}

impl Link {
    pub fn new() -> Self {
        Self {
            openings: [None, None],
            opened: [None, None],
            connections: None,
            ring: Memory::allocate(MESSAGES * MESSAGE_BYTES),
            created: Instant::now(),
        }
    }

    pub fn begin(&mut self, openings: [Box<dyn Opening>; 2]) {
        self.openings = openings.map(Some);
    }

    /// Returns whether both connections are there.
    pub fn open(&mut self) -> Result<bool> {
        if self.connections.is_some() {
            return Ok(true);
        }
        for (opening, opened) in self.openings.iter_mut().zip(&mut self.opened) {
            if let Some(connection) =
                opening.as_mut().map(|each| each.poll()).transpose()?.flatten()
            {
                *opening = None;
                *opened = Some(Registered::new(connection));
            }
        }
        match std::mem::take(&mut self.opened) {
            [Some(messages), Some(bulk)] => self.connections = Some(Connections { messages, bulk }),
            partly => self.opened = partly,
        }
        Ok(self.connections.is_some())
    }

    /// For a link that has yet to carry a message.
    pub fn check_deadline(&self) -> Result<()> {
        if self.created.elapsed() < OPENING_DEADLINE {
            return Ok(());
        }
        let seconds = OPENING_DEADLINE.as_secs();
        Err(Error::Unavailable(format!("the network has made no connection within {seconds} s")))
    }

    pub fn connections(&mut self) -> Option<&mut Connections> {
        self.connections.as_mut()
    }

    /// The first `bytes` of the buffer of the message with this number.
    pub fn message(&self, number: u64, bytes: usize) -> Span {
        let offset = number % MESSAGES as u64 * MESSAGE_BYTES as u64;
        self.ring.span(offset, bytes as u64).expect("the ring has room for every message")
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        // A NIC may still finish an abandoned transfer, so its buffer must not be reused.
        let is_in_use =
            |open: &Connections| open.messages.posted() > 0 && !open.messages.reports_its_end();
        if self.connections.as_ref().is_some_and(is_in_use) {
            std::mem::forget(self.ring.clone());
        }
    }
}
