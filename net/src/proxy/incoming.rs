//! The receiving end of a link.
//!
//! A put's signal waits for its bytes, and for the puts before it. Handshakes and credits guard no
//! bytes of this link, and so take effect at once.

use std::collections::VecDeque;
use std::sync::Arc;

use ringwright_engine::protocol::proxy::NetOffset;
use ringwright_os::raw;
use ringwright_types::{Error, Result};

use super::endpoint::{Endpoints, ProxyEndpoint};
use super::link::{Link, MESSAGES};
use super::memory::{Memory, Span};
use super::outgoing::register_all;
use super::record::{Kind, MESSAGE_BYTES, Record};
use crate::endpoint::ProcessId;

/// No scratch buffer is larger.
const MAX_BULK_BYTES: u64 = 2 << 20;

/// A put or a `Drain` record that waits for bulk data.
struct Waiting {
    record: Record,
    /// Where its bulk transfer has been posted to, and whether that is its rank's memory.
    destination: Option<(Span, bool)>,
}

pub struct Incoming {
    pub process: ProcessId,
    /// The link's number at its sender, and the sender's proxy.
    pub id: u64,
    pub proxy: u32,
    pub link: Link,
    /// The messages that have been received.
    messages: u64,
    waiting: VecDeque<Waiting>,
    /// How many of those need no further posting.
    posted: usize,
    /// It takes the data for ranks that have failed or gone, which the sender must still get rid of.
    discarded: Option<Arc<Memory>>,
    /// Why no more messages can come. What has come is still finished.
    end: Option<Error>,
    /// The last `Drain` record that has been reached, until it is answered.
    pub drained: Option<u64>,
}

fn damaged() -> Error {
    Error::Unavailable("a message from the peer is damaged".into())
}

fn accepting<'a>(endpoints: &'a mut Endpoints, record: &Record) -> Option<&'a mut ProxyEndpoint> {
    endpoints.get_mut(&record.endpoint()).filter(|endpoint| endpoint.accepts(record))
}

fn write_inline(endpoint: &ProxyEndpoint, record: &Record, bytes: &[u8]) -> Option<()> {
    // An empty shard's put is inline, wherever its slot is.
    if bytes.is_empty() {
        return Some(());
    }
    let span = endpoint.span(NetOffset(record.destination()), bytes.len() as u64)?;
    if span.memory.region.is_on_gpu || !span.address.is_multiple_of(8) {
        return None;
    }
    // SAFETY: the span is aligned host memory, and the protocol gives it to this put.
    unsafe {
        if record.count != 0 {
            raw::write(span.address, bytes);
            return Some(());
        }
        // A kernel may be polling these words, and clears each once it has seen it.
        for (word, address) in bytes.as_chunks().0.iter().zip((span.address..).step_by(8)) {
            raw::word(address)
                .store(u64::from_ne_bytes(*word), std::sync::atomic::Ordering::Release);
        }
    }
    Some(())
}

impl Incoming {
    pub fn new(process: ProcessId, id: u64, proxy: u32, link: Link) -> Self {
        Self {
            process,
            id,
            proxy,
            link,
            messages: 0,
            waiting: VecDeque::new(),
            posted: 0,
            discarded: None,
            end: None,
            drained: None,
        }
    }

    pub fn is_idle(&mut self) -> bool {
        self.waiting.is_empty() && self.link.connections().is_some()
    }

    /// Returns whether anything has happened.
    pub fn advance(&mut self, endpoints: &mut Endpoints) -> Result<bool> {
        if !self.link.open()? {
            return self.link.check_deadline().map(|()| false);
        }
        let before = (self.messages, self.waiting.len());
        if self.end.is_none() {
            self.end = self.receive_messages(endpoints).err();
        }
        self.post_bulk(endpoints)?;
        self.finish_puts(endpoints)?;
        match self.end.take_if(|_| self.waiting.is_empty()) {
            Some(error) => Err(error),
            None => Ok(before != (self.messages, self.waiting.len())),
        }
    }

    /// It takes one message at a time, so that a kernel's answer to it need not wait for the next
    /// poll of the connection.
    fn receive_messages(&mut self, endpoints: &mut Endpoints) -> Result<()> {
        self.post_messages()?;
        let Some(open) = self.link.connections() else { return Ok(()) };
        let Some(length) = open.messages.poll()? else { return Ok(()) };
        let span = self.link.message(self.messages, MESSAGE_BYTES.min(length as usize));
        self.messages += 1;
        // SAFETY: the receive has finished, and the buffer is posted again only after this.
        let mut message = unsafe { raw::bytes(span.address, span.bytes) };
        while !message.is_empty() {
            let (kind, record, bytes) = Record::take(&mut message).ok_or_else(damaged)?;
            self.handle(kind, record, bytes, endpoints)?;
        }
        self.post_messages()
    }

    fn post_messages(&mut self) -> Result<()> {
        while let Some(posted) = self.link.connections().map(|open| open.messages.posted())
            && posted < MESSAGES
        {
            let buffer = self.link.message(self.messages + posted as u64, MESSAGE_BYTES);
            let Some(open) = self.link.connections() else { break };
            if !open.messages.post(&buffer)? {
                break;
            }
        }
        Ok(())
    }

    fn handle(
        &mut self,
        kind: Kind,
        record: Record,
        bytes: &[u8],
        endpoints: &mut Endpoints,
    ) -> Result<()> {
        match (kind, accepting(endpoints, &record)) {
            (Kind::Handshake, Some(endpoint)) => endpoint.store_handshake(&record),
            (Kind::Signal, Some(endpoint)) => endpoint.signal(&record),
            (Kind::Failure, Some(endpoint)) => endpoint.rank.on_remote_failure(record.words[0]),
            (Kind::InlinePut, Some(endpoint)) => {
                write_inline(endpoint, &record, bytes).ok_or_else(damaged)?;
                self.waiting.push_back(Waiting { record, destination: None });
            }
            (Kind::BulkPut | Kind::Drain, _) => {
                self.waiting.push_back(Waiting { record, destination: None });
            }
            (_, None) => {}
        }
        Ok(())
    }

    fn post_bulk(&mut self, endpoints: &mut Endpoints) -> Result<()> {
        while let Some(&Waiting { record, .. }) = self.waiting.get(self.posted) {
            if record.kind == Kind::BulkPut as u8 {
                let endpoint = accepting(endpoints, &record);
                if let Some(endpoint) = endpoint.as_ref().filter(|_| record.sequence == 0) {
                    register_all(&mut self.link, endpoint.regions.values())?;
                }
                let span = match &endpoint {
                    Some(endpoint) => {
                        endpoint.span(NetOffset(record.destination()), record.bytes())
                    }
                    None => self.discard(record.bytes()),
                };
                let span = span.ok_or_else(damaged)?;
                let Some(open) = self.link.connections() else { break };
                if !open.bulk.post(&span)? {
                    break;
                }
                self.waiting[self.posted].destination = Some((span, endpoint.is_some()));
                if let Some(endpoint) = endpoint {
                    endpoint.begin_transfer();
                }
            }
            self.posted += 1;
        }
        Ok(())
    }

    /// Its pages take no memory until they are written or registered.
    fn discard(&mut self, bytes: u64) -> Option<Span> {
        self.discarded
            .get_or_insert_with(|| Memory::allocate(MAX_BULK_BYTES as usize))
            .span(0, bytes)
    }

    fn finish_puts(&mut self, endpoints: &mut Endpoints) -> Result<()> {
        let Some(open) = self.link.connections() else { return Ok(()) };
        if open.bulk.posted() == 0 {
            // A connection may have work left from a transfer that it has reported.
            open.bulk.poll()?;
        }
        while self.posted > 0
            && (self.waiting[0].destination.is_none() || open.bulk.poll()?.is_some())
        {
            self.posted -= 1;
            let Some(finished) = self.waiting.pop_front() else { break };
            let record = finished.record;
            if record.kind == Kind::Drain as u8 {
                self.drained = Some(record.sequence);
            } else if let Some(endpoint) = accepting(endpoints, &record) {
                endpoint.signal(&record);
            }
            finished.release(endpoints);
        }
        Ok(())
    }

    /// Closes the link. Returns the puts that a NIC may still finish, if the peer is alive.
    pub fn close(mut self, endpoints: &mut Endpoints) -> Abandoned {
        let mut abandoned = Abandoned(self.waiting);
        if self.link.connections().is_none_or(|open| open.bulk.reports_its_end()) {
            drop(self.link);
            abandoned.release(endpoints);
        }
        abandoned
    }
}

/// Puts that keep their destinations from being reused.
pub struct Abandoned(VecDeque<Waiting>);

impl Abandoned {
    /// Gives their ranks' memory back.
    pub fn release(&mut self, endpoints: &mut Endpoints) {
        for waiting in self.0.drain(..) {
            waiting.release(endpoints);
        }
    }
}

impl Waiting {
    fn release(self, endpoints: &mut Endpoints) {
        if let Some((_, true)) = self.destination
            && let Some(endpoint) = endpoints.get_mut(&self.record.endpoint())
        {
            endpoint.end_transfer();
        }
    }
}
