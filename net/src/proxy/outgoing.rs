//! The sending end of a link. Records that are queued together leave in one message.

use std::collections::VecDeque;
use std::sync::Arc;

use ringwright_engine::plan::PUT_DONE;
use ringwright_os::raw;
use ringwright_types::Result;

use super::endpoint::Endpoints;
use super::link::{Link, MESSAGES};
use super::memory::{Memory, Span};
use super::record::{Kind, MESSAGE_BYTES, Record};

/// A put whose source the link may still read.
pub struct PendingPut {
    pub record: Record,
    pub source: Span,
    /// The row and the word of the sender's own `PUT_DONE` semaphore.
    pub own_row: u32,
    pub done_word: u64,
}

enum Queued {
    Record(Record),
    Put(PendingPut),
}

pub struct Outgoing {
    pub id: u64,
    pub link: Link,
    queue: VecDeque<Queued>,
    /// The messages that have been posted, and the bytes of the next that are filled in.
    messages: u64,
    filled: usize,
    has_delivered: bool,
    /// The puts that are in messages, oldest first. The sources of the first `posted` are posted.
    puts: VecDeque<PendingPut>,
    posted: usize,
    /// The last `Drain` record that has been queued, and the last that has been answered.
    pub drains: [u64; 2],
}

impl PendingPut {
    fn is_bulk(&self) -> bool {
        self.record.kind == Kind::BulkPut as u8
    }

    pub fn finish(self, endpoints: &mut Endpoints) {
        let Record { communicator, sender, receiver, .. } = self.record;
        if let Some(endpoint) = endpoints.get_mut(&(communicator, sender)) {
            endpoint.store_semaphore(self.own_row, receiver, PUT_DONE, self.done_word);
            endpoint.end_transfer();
        }
    }
}

impl Outgoing {
    pub fn new(id: u64) -> Self {
        Self {
            id,
            link: Link::new(),
            queue: VecDeque::new(),
            messages: 0,
            filled: 0,
            has_delivered: false,
            puts: VecDeque::new(),
            posted: 0,
            drains: [0; 2],
        }
    }

    pub fn push(&mut self, record: Record) {
        self.queue.push_back(Queued::Record(record));
    }

    pub fn push_put(&mut self, put: PendingPut) {
        self.queue.push_back(Queued::Put(put));
    }

    /// Whether it has nothing to send or to wait for.
    pub fn is_idle(&mut self) -> bool {
        let has_posted = self.link.connections().is_some_and(|open| open.messages.posted() > 0);
        self.queue.is_empty() && self.filled == 0 && self.puts.is_empty() && !has_posted
    }

    pub fn has_delivered(&self) -> bool {
        self.has_delivered
    }

    /// Returns whether anything has happened.
    pub fn advance(&mut self, endpoints: &mut Endpoints) -> Result<bool> {
        if !self.has_delivered {
            self.link.check_deadline()?;
        }
        if !self.link.open()? {
            return Ok(false);
        }
        let before = (self.messages, self.puts.len());
        self.send_messages(endpoints)?;
        self.send_bulk(endpoints)?;
        Ok(before != (self.messages, self.puts.len()))
    }

    fn send_messages(&mut self, endpoints: &mut Endpoints) -> Result<()> {
        loop {
            let Some(open) = self.link.connections() else { return Ok(()) };
            while open.messages.posted() > 0 && open.messages.poll()?.is_some() {
                self.has_delivered = true;
            }
            if open.messages.posted() == MESSAGES {
                return Ok(());
            }
            self.fill_message(endpoints)?;
            let message = self.link.message(self.messages, self.filled);
            let Some(open) = self.link.connections() else { return Ok(()) };
            if self.filled == 0 || !open.messages.post(&message)? {
                return Ok(());
            }
            self.messages += 1;
            self.filled = 0;
        }
    }

    fn fill_message(&mut self, endpoints: &Endpoints) -> Result<()> {
        let start = self.link.message(self.messages, MESSAGE_BYTES).address;
        while let Some(next) = self.queue.front() {
            let (Queued::Record(record) | Queued::Put(PendingPut { record, .. })) = next;
            let end = self.filled + size_of::<Record>() + record.inline_bytes();
            if end > MESSAGE_BYTES {
                break;
            }
            let address = start + self.filled as u64;
            // SAFETY: the message has room and is not posted, and a put holds its source.
            unsafe {
                raw::write(address, bytemuck::bytes_of(record));
                if let Queued::Put(put) = next {
                    let bytes = record.inline_bytes() as u64;
                    raw::copy(put.source.address, address + size_of::<Record>() as u64, bytes);
                }
            }
            self.filled = end;
            if let Some(Queued::Put(put)) = self.queue.pop_front() {
                let own = endpoints.get(&(put.record.communicator, put.record.sender));
                let is_probe = put.record.sequence == 0;
                self.puts.push_back(put);
                if let Some(endpoint) = own.filter(|_| is_probe) {
                    register_all(&mut self.link, endpoint.regions.values())?;
                }
            }
        }
        Ok(())
    }

    fn send_bulk(&mut self, endpoints: &mut Endpoints) -> Result<()> {
        let Some(open) = self.link.connections() else { return Ok(()) };
        while let Some(put) = self.puts.get(self.posted) {
            // An inline put is done when its message is on its way.
            let is_posted =
                if put.is_bulk() { open.bulk.post(&put.source)? } else { self.filled == 0 };
            if !is_posted {
                break;
            }
            self.posted += 1;
        }
        while self.posted > 0 && (!self.puts[0].is_bulk() || open.bulk.poll()?.is_some()) {
            self.posted -= 1;
            if let Some(put) = self.puts.pop_front() {
                put.finish(endpoints);
            }
        }
        Ok(())
    }

    /// Closes the link, and gives the sources of its puts back.
    pub fn abandon(self, endpoints: &mut Endpoints) {
        let Self { link, queue, mut puts, .. } = self;
        drop(link);
        for queued in queue {
            if let Queued::Put(put) = queued {
                puts.push_back(put);
            }
        }
        for put in puts {
            put.finish(endpoints);
        }
    }
}

/// Memory that cannot be registered then fails a set-up's probe, and not a later call.
pub fn register_all<'a>(
    link: &mut Link,
    regions: impl Iterator<Item = &'a Arc<Memory>>,
) -> Result<()> {
    let Some(open) = link.connections() else { return Ok(()) };
    for memory in regions {
        open.bulk.register(memory)?;
    }
    Ok(())
}
