//! Agreeing on a network. Each rank opens the first that it can, until all have the same kind.

use std::sync::Arc;

use parking_lot::Mutex;
use ringwright_types::{Error, Rank, Result};
use serde::{Deserialize, Serialize};

use super::network::{Bootstrap, NetworkKind, NetworkOffer, NetworkRequest};
use super::rendezvous::{AllGatherRequest, Rendezvous};
use super::round::{RankAndSize, RoundId};

/// What has failed its test on a device, so that later communicators do not wait for it again.
#[derive(Default)]
pub(crate) struct NetworkFaults(Mutex<Vec<Fault>>);

struct Fault {
    kind: NetworkKind,
    with_gpudirect: bool,
    cause: String,
}

impl NetworkFaults {
    pub fn note(&self, kind: NetworkKind, with_gpudirect: bool, cause: String) {
        self.0.lock().push(Fault { kind, with_gpudirect, cause });
    }

    fn cause(&self, kind: NetworkKind, with_gpudirect: bool) -> Option<String> {
        let faults = self.0.lock();
        let is_it = |fault: &&Fault| fault.kind == kind && fault.with_gpudirect == with_gpudirect;
        faults.iter().find(is_it).map(|fault| fault.cause.clone())
    }
}

#[derive(Serialize, Deserialize)]
struct Opened {
    offer: NetworkOffer,
    /// Why an earlier kind that the machine has is not used.
    skipped: Option<String>,
    /// Why GPUDirect, which the NICs claim, is not used.
    gpudirect_fault: Option<String>,
}

/// It is the same on all ranks.
pub(crate) struct ChosenNetwork {
    pub kind: NetworkKind,
    pub has_gpudirect: bool,
    /// Each rank's. In a simulation it is empty.
    pub offers: Arc<[NetworkOffer]>,
    /// A rank that could not use a better network, and why.
    pub fallback: Option<(Rank, String)>,
    pub gpudirect_fault: Option<(Rank, String)>,
}

/// One round of the agreement.
pub(crate) struct NetworkChoice(AllGatherRequest<Result<Arc<ChosenNetwork>>>);

fn open_first(
    bootstrap: &dyn Bootstrap,
    mut request: NetworkRequest,
    faults: &NetworkFaults,
) -> Result<Opened> {
    let mut skipped = None;
    loop {
        let opened = match faults.cause(request.kind, false) {
            Some(cause) => Err(Error::Unavailable(cause)),
            None => bootstrap.open_network(&request),
        };
        let next = request.kind.next();
        match (opened, next) {
            (Ok(Some(mut offer)), _) => {
                let gpudirect_fault = faults.cause(offer.kind, true);
                offer.has_gpudirect &= gpudirect_fault.is_none();
                return Ok(Opened { offer, skipped, gpudirect_fault });
            }
            (Ok(None), Some(kind)) => request.kind = kind,
            (Err(error), Some(kind)) => {
                skipped.get_or_insert(error.to_string());
                request.kind = kind;
            }
            (Err(error), None) => return Err(error),
            (Ok(None), None) => return Err(Error::Unavailable("there is no network".into())),
        }
        request.is_asked_for = false;
    }
}

impl ChosenNetwork {
    fn new(all: Vec<Opened>) -> Arc<Self> {
        let kind = all.iter().map(|each| each.offer.kind).max().unwrap_or(NetworkKind::Tcp);
        let best = all.iter().map(|each| each.offer.kind).min().unwrap_or(kind);
        let ranks = || (0..).zip(&all);
        let fallback = ranks().find_map(|(rank, each)| {
            let lacks = (each.offer.kind != best).then(|| format!("it lacks {}", best.name()));
            Some((rank, each.skipped.clone().or(lacks)?))
        });
        let gpudirect_fault =
            ranks().find_map(|(rank, each)| Some((rank, each.gpudirect_fault.clone()?)));
        Arc::new(Self {
            kind,
            has_gpudirect: all.iter().all(|each| each.offer.has_gpudirect),
            offers: all.iter().map(|each| each.offer).collect(),
            fallback,
            gpudirect_fault,
        })
    }

    pub fn simulated(offer: NetworkOffer) -> Arc<Self> {
        Arc::new(Self {
            kind: offer.kind,
            has_gpudirect: offer.has_gpudirect,
            offers: Arc::default(),
            fallback: None,
            gpudirect_fault: None,
        })
    }

    /// If not, all ranks must choose again, from [`Self::kind`] on.
    pub fn is_unanimous(&self) -> bool {
        self.offers.iter().all(|offer| offer.kind == self.kind)
    }
}

impl NetworkChoice {
    /// `request` has the first kind to try.
    pub fn begin(
        rendezvous: &Arc<Rendezvous>,
        bootstrap: &dyn Bootstrap,
        (round, member): (RoundId, RankAndSize),
        request: NetworkRequest,
        faults: &NetworkFaults,
    ) -> Result<Self> {
        let opened = open_first(bootstrap, request, faults);
        rendezvous.all_gather_results(round, member, opened, ChosenNetwork::new).map(Self)
    }

    pub fn missing_rank(&self) -> Option<Rank> {
        self.0.missing_rank()
    }

    /// The inner error is one on which all ranks agree.
    pub fn poll(&self) -> Result<Option<Result<Arc<ChosenNetwork>>>> {
        Ok(self.0.poll()?.map(|result| (*result).clone()))
    }
}
