//! A rank's part in set-up: unique ids, and its requests to the root.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::communicator::{Courier, Delivery, Meeting, Network, Parcel, Terminal};
use ringwright_engine::{Error, Rank, Result, require};

use super::endpoint::{Endpoint, ProcessId};
use super::fabric;
use super::frame::{Frame, ToRoot};
use super::requests::Request;
use super::service::{NetService, wait_until};
use super::transport::Transport;
use crate::machine;

/// As NCCL's.
pub const ID_BYTES: usize = 128;
/// Changes whenever frames, set-up messages, plans or the layout of an arena do.
const MAGIC: &[u8; 4] = b"RWv3";
/// How often the root is asked who is absent.
const ASK_INTERVAL: Duration = Duration::from_millis(100);
/// A root that is silent for this long is itself the absentee.
const SILENCE: Duration = Duration::from_secs(1);
/// How long a call waits for a frame to leave that must outlast the process.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

/// An id whose root is this process.
pub fn new_id() -> Result<[u8; ID_BYTES]> {
    id_at(u128::from_le_bytes(machine::random()?), None)
}

/// The id of communicator `number`. Its root is the process of its first rank if that address is
/// given, and otherwise this one.
pub fn id_at(number: u128, first_rank: Option<&[u8]>) -> Result<[u8; ID_BYTES]> {
    let own = NetService::get()?.connections.endpoint.to_bytes();
    let is_first_rank = [u8::from(first_rank.is_some())];
    let root = first_rank.unwrap_or(&own);
    let parts = [&MAGIC[..], &number.to_le_bytes(), &is_first_rank, root, &[0; ID_BYTES]].concat();
    Ok(std::array::from_fn(|index| parts[index]))
}

/// The communicator's id for the engine, and the courier to its root.
pub fn join(id: &[u8; ID_BYTES]) -> Result<(u128, Arc<dyn Courier>)> {
    require!(id.starts_with(MAGIC), "the unique id was not made by this release of Ringwright");
    let number = u128::from_le_bytes(std::array::from_fn(|index| id[4 + index]));
    Ok((number, Arc::new(Client::of(&id[21..], id[20] != 0)?)))
}

#[derive(Clone, Copy)]
struct Client {
    service: &'static NetService,
    root: ProcessId,
    /// Whoever makes an id need not be a rank at all.
    is_root_first_rank: bool,
}

impl Client {
    fn of(address: &[u8], is_root_first_rank: bool) -> Result<Self> {
        let endpoint = Endpoint::from_bytes(address)?;
        let service = NetService::get()?;
        Ok(Self { service, root: service.connections.introduce(endpoint), is_root_first_rank })
    }

    fn send(&self, request: ToRoot) {
        self.service.send(self.root, &Frame::ToRoot(request));
    }

    fn send_and_flush(&self, request: ToRoot) {
        self.send(request);
        if let Some(tx) = self.service.connections.existing(self.root) {
            wait_until(Instant::now() + FLUSH_DEADLINE, || tx.is_flushed());
        }
    }
}

impl Courier for Client {
    fn address(&self) -> Vec<u8> {
        self.service.connections.endpoint.to_bytes()
    }

    fn towards(&self, address: &[u8]) -> Result<Arc<dyn Courier>> {
        Ok(Arc::new(Self::of(address, true)?))
    }

    fn reserve(&self, id: u128, rank: Rank, ranks: u32) {
        self.send_and_flush(ToRoot::Reserve { id, rank, ranks });
    }

    fn post(
        &self,
        meeting: Meeting,
        (rank, ranks): (Rank, u32),
        message: Vec<u8>,
    ) -> Box<dyn Parcel> {
        self.service.ranks.collect();
        let request = self.service.requests.add(meeting, self.root, rank);
        self.send(ToRoot::Post { meeting, rank, ranks, message });
        Box::new(Posted { client: *self, request, asked: Mutex::default() })
    }

    fn fail(&self, meeting: Meeting, if_absent: Option<Rank>, error: Error) {
        let request = ToRoot::Fail { meeting, if_absent, error };
        // Every rank reports an absence, but only this one knows of its own error.
        if if_absent.is_some() { self.send(request) } else { self.send_and_flush(request) }
    }

    fn desert(&self, id: u128, rank: Rank) {
        self.send(ToRoot::Abort { id, rank });
    }

    fn finish(&self, id: u128) {
        self.send(ToRoot::Finish { id });
    }

    fn open_fabric(&self, position: usize, is_asked_for: bool) -> Result<Vec<u8>> {
        let service = self.service;
        if !is_asked_for && !fabric::is_likely() {
            return Ok(Vec::new());
        }
        service.fabric.open(&service.connections.endpoint, service, position, is_asked_for)
    }

    fn try_fabric(&self, peers: &[(&[u8], &[u8])]) -> Delivery {
        let fabric = &self.service.fabric;
        let send = |&(address, name): &(&[u8], &[u8])| {
            require!(!name.is_empty(), "another rank has no NIC for libfabric");
            let peer = Endpoint::from_bytes(address)?;
            fabric.introduce(&peer, name)?;
            fabric.test(peer.process);
            Ok(self.service.connections.introduce(peer))
        };
        let sent: Result<Vec<_>> = peers.iter().map(send).collect();
        Box::new(move || {
            let mut have_arrived = true;
            for peer in sent.clone()? {
                have_arrived &= fabric.has_delivered(peer)?;
            }
            Ok(have_arrived)
        })
    }

    fn connect(&self, terminal: Terminal) -> Result<Arc<dyn Network>> {
        Ok(Arc::new(Transport::new(self.service, terminal)?))
    }
}

struct Posted {
    client: Client,
    request: Arc<Request>,
    /// When the root was first and last asked who is absent.
    asked: Mutex<Option<(Instant, Instant)>>,
}

impl Parcel for Posted {
    fn answer(&self) -> Result<Option<Arc<Vec<Vec<u8>>>>> {
        let Client { service, root, is_root_first_rank } = self.client;
        service.connections.progress(root);
        // Read first: a root may answer and then exit.
        let death = service.connections.cause_of_death(root);
        match (self.request.answer.get(), death) {
            (None, Some(_)) if is_root_first_rank => Err(Error::Died { rank: 0 }),
            (None, Some(cause)) => Err(Error::Unavailable(format!(
                "the process that made the unique id has died: {cause}"
            ))),
            (answer, _) => answer.cloned().transpose(),
        }
    }

    fn absentee(&self) -> Option<Rank> {
        if self.request.answer.get().is_some() {
            return None;
        }
        let now = Instant::now();
        let mut asked = self.asked.lock();
        let first = asked.map_or(now, |(first, _)| first);
        if asked.is_none_or(|(_, last)| now - last >= ASK_INTERVAL) {
            *asked = Some((first, now));
            self.client.send(ToRoot::WhoIsAbsent { meeting: self.request.meeting });
        }
        self.request.absent.lock().or((now - first >= SILENCE).then_some(0))
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        let Request { meeting, rank, .. } = *self.request;
        self.client.service.requests.remove(&self.request);
        if self.request.answer.get().is_none() {
            self.client.send(ToRoot::Withdraw { meeting, rank });
        }
    }
}
