//! A rank's part in set-up: unique ids, and its requests to the root.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringwright_engine::bootstrap::{
    Bootstrap, BootstrapRequest, EndpointConfig, NetworkOffer, NetworkRequest, RankAndSize, RoundId,
};
use ringwright_engine::protocol::NetTransport;
use ringwright_os::machine;
use ringwright_types::{Error, Rank, Result, require};

use crate::endpoint::{Endpoint, ID_BYTES, ProcessId};
use crate::frame::{Frame, ToRoot};
use crate::requests::Request;
use crate::service::{NetService, wait_until};
use crate::transport::Transport;

/// Changes whenever frames, set-up messages, plans or the layout of a comm buffer do.
const MAGIC: &[u8; 4] = b"RWv4";
/// How often the root is asked who is absent.
const ASK_INTERVAL: Duration = Duration::from_millis(100);
/// A root that is silent for this long is itself the missing rank.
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

/// The communicator's id for the engine, and the bootstrap to its root.
pub fn join(id: &[u8; ID_BYTES]) -> Result<(u128, Arc<dyn Bootstrap>)> {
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

impl Bootstrap for Client {
    fn address(&self) -> Vec<u8> {
        self.service.connections.endpoint.to_bytes()
    }

    fn rooted_at(&self, address: &[u8]) -> Result<Arc<dyn Bootstrap>> {
        Ok(Arc::new(Self::of(address, true)?))
    }

    fn reserve(&self, id: u128, RankAndSize { rank, ranks }: RankAndSize) {
        self.send_and_flush(ToRoot::Reserve { id, rank, ranks });
    }

    fn all_gather(
        &self,
        round_id: RoundId,
        RankAndSize { rank, ranks }: RankAndSize,
        message: Vec<u8>,
    ) -> Box<dyn BootstrapRequest> {
        self.service.collect();
        let request = self.service.requests.add(round_id, self.root, rank);
        self.send(ToRoot::Post { round_id, rank, ranks, message });
        Box::new(Posted { client: *self, request, asked: Mutex::default() })
    }

    fn fail(&self, round_id: RoundId, if_missing: Option<Rank>, error: Error) {
        let request = ToRoot::Fail { round_id, if_missing, error };
        // Every rank reports an absence, but only this one knows of its own error.
        if if_missing.is_some() { self.send(request) } else { self.send_and_flush(request) }
    }

    fn abort_init(&self, id: u128, rank: Rank) {
        self.send(ToRoot::Abort { id, rank });
    }

    fn finish(&self, id: u128) {
        self.send(ToRoot::Finish { id });
    }

    fn open_network(&self, request: &NetworkRequest) -> Result<Option<NetworkOffer>> {
        self.service.open_network(request)
    }

    fn connect(&self, endpoint_config: EndpointConfig) -> Result<Arc<dyn NetTransport>> {
        Ok(Arc::new(Transport::new(self.service, endpoint_config)?))
    }
}

struct Posted {
    client: Client,
    request: Arc<Request>,
    /// When the root was first and last asked who is absent.
    asked: Mutex<Option<(Instant, Instant)>>,
}

impl BootstrapRequest for Posted {
    fn poll(&self) -> Result<Option<Arc<Vec<Vec<u8>>>>> {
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

    fn missing_rank(&self) -> Option<Rank> {
        if self.request.answer.get().is_some() {
            return None;
        }
        let now = Instant::now();
        let mut asked = self.asked.lock();
        let first = asked.map_or(now, |(first, _)| first);
        if asked.is_none_or(|(_, last)| now - last >= ASK_INTERVAL) {
            *asked = Some((first, now));
            self.client.send(ToRoot::WhoIsAbsent { round_id: self.request.round_id });
        }
        self.request.absent.lock().or((now - first >= SILENCE).then_some(0))
    }
}

impl Drop for Posted {
    fn drop(&mut self) {
        let Request { round_id, rank, .. } = *self.request;
        self.client.service.requests.remove(&self.request);
        if self.request.answer.get().is_none() {
            self.client.send(ToRoot::Withdraw { round_id, rank });
        }
    }
}
