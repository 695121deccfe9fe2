//! All that one proxy does in one pass: take commands, make links, send and receive.

use ringwright_engine::protocol::{Cause, Failure};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringwright_engine::protocol::layout::semaphore_word;
use ringwright_engine::protocol::proxy::{Command, INLINE_BYTES, Put, Route, Signal};
use ringwright_types::{Error, Result};
use rustc_hash::FxHashMap;

use super::ProxyEvents;
use super::endpoint::Endpoints;
use super::incoming::{Abandoned, Incoming};
use super::link::{Link, TRAFFICS};
use super::memory::Memory;
use super::outgoing::{Outgoing, PendingPut};
use super::record::{EndpointId, Kind, Record};
use crate::endpoint::ProcessId;
use crate::frame::{Frame, LinkFrame};
use crate::nic::Nic;

/// A peer's death causes errors too. An error is reported only if no death explains it by then.
const ERROR_DELAY: Duration = Duration::from_secs(1);
/// Polling a connection may be a system call, so each pass polls only this many quiet links.
const QUIET_LINKS: usize = 4;
/// A link is quiet after this many passes without a message.
const QUIET_AFTER: u64 = 4096;

/// The process and the proxy that a link leads to, and the NIC that it leaves by.
type Target = (ProcessId, u32, usize);

/// An error that has yet to be reported, with the ranks that may have lost messages by it.
struct PendingError {
    process: Option<ProcessId>,
    error: Error,
    endpoints: Vec<EndpointId>,
    since: Instant,
}

pub struct State {
    number: u32,
    events: &'static dyn ProxyEvents,
    nics: Vec<Box<dyn Nic>>,
    pub endpoints: Endpoints,
    outgoing: FxHashMap<Target, Outgoing>,
    /// The outgoing links that are not idle.
    busy: Vec<Target>,
    /// Each with the last pass in which it was active.
    incoming: Vec<(Incoming, u64)>,
    /// What failed links have left. It is kept until their processes die.
    abandoned: Vec<(ProcessId, Abandoned)>,
    /// All registered memory. Only [`Self::take_unused_memory`] lets go of any.
    pub memories: Vec<Arc<Memory>>,
    errors: Vec<PendingError>,
    last_death: Option<Instant>,
    last_link: u64,
    passes: u64,
    commands: Vec<(EndpointId, Command)>,
}

impl State {
    pub fn new(number: u32, events: &'static dyn ProxyEvents, nics: Vec<Box<dyn Nic>>) -> Self {
        Self {
            number,
            events,
            nics,
            endpoints: Endpoints::default(),
            outgoing: FxHashMap::default(),
            busy: Vec::new(),
            incoming: Vec::new(),
            abandoned: Vec::new(),
            memories: Vec::new(),
            errors: Vec::new(),
            last_death: None,
            last_link: 0,
            passes: 0,
            commands: Vec::new(),
        }
    }

    /// Whether nothing can need the proxy until a rank is added or a frame comes.
    pub fn is_unused(&self) -> bool {
        self.endpoints.is_empty() && self.busy.is_empty() && self.incoming.is_empty()
    }

    /// Whether anything is left to send to a peer that has been reached.
    pub fn has_unsent(&self) -> bool {
        self.busy.iter().filter_map(|target| self.outgoing.get(target)).any(Outgoing::has_delivered)
    }

    /// Returns whether anything has happened.
    pub fn pass(&mut self) -> bool {
        self.passes += 1;
        let mut has_advanced = self.take_commands();
        for index in 0..self.nics.len() {
            if let Err(error) = self.nics[index].progress() {
                self.note_error(None, error);
            }
        }
        has_advanced |= self.advance_outgoing();
        has_advanced |= self.advance_incoming(None);
        if !self.errors.is_empty() {
            self.report_errors();
        }
        has_advanced
    }

    fn take_commands(&mut self) -> bool {
        let mut commands = std::mem::take(&mut self.commands);
        for (&id, endpoint) in &mut self.endpoints {
            commands
                .extend(std::iter::from_fn(|| endpoint.pop_command()).map(|command| (id, command)));
        }
        let has_any = !commands.is_empty();
        for (id, command) in commands.drain(..) {
            self.submit(id, command);
        }
        self.commands = commands;
        has_any
    }

    pub fn submit(&mut self, id: EndpointId, command: Command) {
        match command {
            Command::Handshake(route, words) => {
                let record = Record { words, ..record_for(Kind::Handshake, id, route, None) };
                if let Some(link) = self.link_for(id, route) {
                    link.push(record);
                }
            }
            Command::Signal(route, signal) => {
                let record = record_for(Kind::Signal, id, route, Some(signal));
                if let Some(link) = self.link_for(id, route) {
                    link.push(record);
                }
            }
            Command::Put(route, put) => self.submit_put(id, route, put),
            Command::Revoke { failure } => self.revoke(id, failure),
        }
    }

    /// All ranks hear of the failure with the rank's status. Those that it has links to hear at
    /// once, so that a late one does not finish a call with what this rank has already sent.
    fn revoke(&mut self, id: EndpointId, failure: u64) {
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        if !endpoint.revoke() {
            return;
        }
        let rank = endpoint.rank.clone();
        self.events.broadcast_status(&rank);
        // A mismatch and a network error come with details, which only the status has.
        let cause = Failure::from_word(failure).map(|failure| failure.cause);
        if matches!(cause, Some(Cause::Mismatch | Cause::Network)) {
            return;
        }
        let config = &rank.endpoint_config;
        for peer in (0..config.layout.ranks).filter(|&peer| rank.is_remote(peer)) {
            let target = (rank.processes[peer as usize], config.offers[peer as usize].proxy, 0);
            let route = Route { peer, own_row: 0, peer_row: 0, sequence: 0 };
            if self.outgoing.contains_key(&target)
                && let Some(link) = self.link_for(id, route)
            {
                link.push(Record {
                    words: [failure, 0, 0, 0],
                    ..record_for(Kind::Failure, id, route, None)
                });
            }
        }
    }

    fn submit_put(&mut self, id: EndpointId, route: Route, put: Put) {
        let Some(endpoint) = self.endpoints.get_mut(&id) else { return };
        let bytes = u64::from(put.bytes);
        // Slots are aligned, so a last word is whole even where the data is not.
        let Some(mut source) = endpoint.span(put.source, bytes.next_multiple_of(8)) else {
            return self.events.on_error(&endpoint.rank, route.peer, "a put has no source");
        };
        source.bytes = bytes;
        endpoint.rank.count_sent(bytes);
        let is_inline = bytes == 0 || bytes <= INLINE_BYTES && !source.memory.region.is_on_gpu;
        let kind = if is_inline { Kind::InlinePut } else { Kind::BulkPut };
        let words = [put.destination.0, bytes, 0, 0];
        let pending = PendingPut {
            record: Record { words, ..record_for(kind, id, route, put.signal) },
            source,
            own_row: route.own_row,
            done_word: semaphore_word(route.sequence, put.number),
        };
        endpoint.begin_transfer();
        match self.link_for(id, route) {
            Some(link) => link.push_put(pending),
            None => pending.finish(&mut self.endpoints),
        }
    }

    /// The link that a channel uses, which is begun if there is none. A dead peer has none.
    fn link_for(&mut self, id: EndpointId, route: Route) -> Option<&mut Outgoing> {
        let rank = &self.endpoints.get(&id)?.rank;
        let peer = route.peer as usize;
        let process = *rank.processes.get(peer)?;
        let proxy = rank.endpoint_config.offers[peer].proxy;
        let nic = route.own_row as usize % self.nics.len();
        let target = (process, proxy, nic);
        if !self.outgoing.contains_key(&target) {
            if self.events.is_dead(process) {
                return None;
            }
            self.last_link += 1;
            self.outgoing.insert(target, Outgoing::new(self.last_link));
            let caller = self.nics[nic].address();
            let frame = LinkFrame::Listen { from_proxy: self.number, nic, caller };
            self.events.send(process, &Frame::Link { proxy, link: self.last_link, frame });
        }
        let link = self.outgoing.get_mut(&target)?;
        if link.is_idle() && !self.busy.contains(&target) {
            self.busy.push(target);
        }
        Some(link)
    }

    fn advance_outgoing(&mut self) -> bool {
        let mut has_advanced = false;
        let mut index = 0;
        while let Some(&target) = self.busy.get(index) {
            let Some(link) = self.outgoing.get_mut(&target) else {
                self.busy.swap_remove(index);
                continue;
            };
            match link.advance(&mut self.endpoints) {
                Ok(has_moved) if link.is_idle() => {
                    has_advanced |= has_moved;
                    self.busy.swap_remove(index);
                }
                Ok(has_moved) => {
                    has_advanced |= has_moved;
                    index += 1;
                }
                Err(error) => self.fail_outgoing(target, error),
            }
        }
        has_advanced
    }

    fn fail_outgoing(&mut self, target: Target, error: Error) {
        if let Some(link) = self.outgoing.remove(&target) {
            link.abandon(&mut self.endpoints);
            self.note_error(Some(target.0), error);
        }
    }

    /// With a process, it advances all of that one's links and no others.
    fn advance_incoming(&mut self, only: Option<ProcessId>) -> bool {
        let mut has_advanced = false;
        let turns = self.incoming.len().div_ceil(QUIET_LINKS) as u64;
        for index in (0..self.incoming.len()).rev() {
            let (link, last_active) = &mut self.incoming[index];
            let is_due = match only {
                Some(process) => link.process == process,
                None => {
                    let is_quiet = self.passes - *last_active > QUIET_AFTER && link.is_idle();
                    !is_quiet || (self.passes + index as u64).is_multiple_of(turns)
                }
            };
            if !is_due {
                continue;
            }
            let result = link.advance(&mut self.endpoints);
            if let Some(number) = link.drained.take() {
                let frame = LinkFrame::Drained { number };
                self.events
                    .send(link.process, &Frame::Link { proxy: link.proxy, link: link.id, frame });
            }
            match result {
                Ok(false) => {}
                Ok(true) => {
                    *last_active = self.passes;
                    has_advanced = true;
                }
                Err(error) => {
                    let (link, _) = self.incoming.swap_remove(index);
                    let process = link.process;
                    self.abandoned.push((process, link.close(&mut self.endpoints)));
                    if self.events.is_dead(process) {
                        self.release_abandoned(process);
                    }
                    self.note_error(Some(process), error);
                }
            }
        }
        has_advanced
    }

    pub fn handle_frame(&mut self, from: ProcessId, id: u64, frame: LinkFrame) {
        let target = self.outgoing.iter().find(|(target, link)| target.0 == from && link.id == id);
        match (frame, target.map(|(&target, _)| target)) {
            (LinkFrame::Listen { from_proxy, nic, caller }, _) => {
                let handles = self.listen(nic, &caller).map(|(link, handles)| {
                    self.incoming.push((Incoming::new(from, id, from_proxy, link), self.passes));
                    handles
                });
                let frame = LinkFrame::Listening { handles };
                self.events.send(from, &Frame::Link { proxy: from_proxy, link: id, frame });
            }
            (LinkFrame::Listening { handles }, Some(target)) => {
                if let Err(error) = handles.and_then(|handles| self.connect(target, &handles)) {
                    self.fail_outgoing(target, error);
                }
            }
            (LinkFrame::Drained { number }, Some(target)) => {
                self.outgoing.entry(target).and_modify(|link| link.drains[1] = number);
            }
            (_, None) => {}
        }
    }

    fn listen(&mut self, nic: usize, caller: &[u8]) -> Result<(Link, [Vec<u8>; 2])> {
        let count = self.nics.len();
        let nic = &mut self.nics[nic % count];
        let (for_messages, messages_handle) = nic.listen(TRAFFICS[0], caller)?;
        let (for_bulk, bulk_handle) = nic.listen(TRAFFICS[1], caller)?;
        let mut link = Link::new();
        link.begin([for_messages, for_bulk]);
        Ok((link, [messages_handle, bulk_handle]))
    }

    fn connect(&mut self, target: Target, handles: &[Vec<u8>; 2]) -> Result<()> {
        let nic = &mut self.nics[target.2];
        let openings =
            [nic.connect(TRAFFICS[0], &handles[0])?, nic.connect(TRAFFICS[1], &handles[1])?];
        self.outgoing.entry(target).and_modify(|outgoing| outgoing.link.begin(openings));
        Ok(())
    }

    /// Asks these processes to say when all that they have been sent has taken effect. Returns what
    /// [`Self::is_drained`] needs.
    pub fn drain(&mut self, processes: &[ProcessId]) -> Vec<(u64, u64)> {
        // A kernel can end before the proxy has seen its last commands.
        self.take_commands();
        let mut asked = Vec::new();
        for (target, link) in
            self.outgoing.iter_mut().filter(|(target, _)| processes.contains(&target.0))
        {
            link.drains[0] += 1;
            link.push(Record { sequence: link.drains[0], ..Record::of(Kind::Drain) });
            asked.push((link.id, link.drains[0]));
            if !self.busy.contains(target) {
                self.busy.push(*target);
            }
        }
        asked
    }

    pub fn is_drained(&self, asked: &[(u64, u64)]) -> bool {
        let is_behind = |link: &Outgoing| {
            asked.iter().any(|&(id, number)| id == link.id && link.drains[1] < number)
        };
        !self.outgoing.values().any(is_behind)
    }

    /// Takes in what a dead process has sent. Returns whether more may come.
    pub fn take_last_messages(&mut self, process: ProcessId) -> bool {
        for nic in &mut self.nics {
            // The next pass reports an error that stays.
            let _ = nic.progress();
        }
        let has_advanced = self.advance_incoming(Some(process));
        let has_yet_to_end = |(link, _): &mut (Incoming, u64)| {
            link.process == process
                && link.link.connections().is_some_and(|open| open.messages.reports_its_end())
        };
        has_advanced || self.incoming.iter_mut().any(has_yet_to_end)
    }

    pub fn remove_process(&mut self, process: ProcessId) {
        for (_, link) in self.outgoing.extract_if(|target, _| target.0 == process) {
            link.abandon(&mut self.endpoints);
        }
        for (link, _) in self.incoming.extract_if(.., |(link, _)| link.process == process) {
            link.close(&mut self.endpoints).release(&mut self.endpoints);
        }
        self.release_abandoned(process);
        self.errors.retain(|pending| pending.process.is_some_and(|other| other != process));
        self.last_death = Some(Instant::now());
    }

    fn release_abandoned(&mut self, process: ProcessId) {
        for (_, mut puts) in self.abandoned.extract_if(.., |(other, _)| *other == process) {
            puts.release(&mut self.endpoints);
        }
    }

    /// Deregisters the memory that no rank and no transfer uses, for the caller to free.
    pub fn take_unused_memory(&mut self) -> Vec<Arc<Memory>> {
        let unused: Vec<_> =
            self.memories.extract_if(.., |memory| Arc::strong_count(memory) == 1).collect();
        let outgoing = self.outgoing.values_mut().map(|outgoing| &mut outgoing.link);
        let links =
            outgoing.chain(self.incoming.iter_mut().map(|(incoming, _)| &mut incoming.link));
        for open in links.filter(|_| !unused.is_empty()).filter_map(Link::connections) {
            for memory in &unused {
                open.bulk.deregister(memory);
            }
        }
        unused
    }

    /// Without a process, the error is the NIC's own.
    fn note_error(&mut self, process: Option<ProcessId>, error: Error) {
        let is_explained = match process {
            Some(process) => self.events.is_dead(process),
            None => self.last_death.is_some_and(|death| death.elapsed() < ERROR_DELAY),
        };
        let is_repeated =
            process.is_none() && self.errors.iter().any(|known| known.process.is_none());
        if is_explained || is_repeated {
            return;
        }
        if let Some(process) = process {
            // If the process has died, this has that noticed soon.
            self.events.send(process, &Frame::Ping);
        }
        let endpoints = self.endpoints.keys().copied().collect();
        self.errors.push(PendingError { process, error, endpoints, since: Instant::now() });
    }

    fn report_errors(&mut self) {
        for pending in self.errors.extract_if(.., |pending| pending.since.elapsed() >= ERROR_DELAY)
        {
            let cause = pending.error.to_string();
            for endpoint in pending.endpoints.iter().filter_map(|id| self.endpoints.get(id)) {
                let rank = &endpoint.rank;
                let peer = match pending.process {
                    Some(process) => rank.ranks_of(process).find(|&peer| rank.is_remote(peer)),
                    None => Some(rank.endpoint_config.rank),
                };
                if let Some(peer) = peer {
                    self.events.on_error(rank, peer, &cause);
                }
            }
        }
    }
}

fn record_for(
    kind: Kind,
    (communicator, sender): EndpointId,
    route: Route,
    signal: Option<Signal>,
) -> Record {
    Record {
        communicator,
        receiver: route.peer,
        sender,
        sequence: route.sequence,
        semaphore: signal.map_or(0, |signal| signal.semaphore),
        row: route.peer_row as u16,
        count: signal.map_or(0, |signal| signal.count),
        ..Record::of(kind)
    }
}
