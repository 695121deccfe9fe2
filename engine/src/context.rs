//! A device together with what its communicators share: settings, the ledger and the pool.

use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::communicator::Health;
use crate::config::Config;
use crate::device::{Device, Residence};
use crate::ledger::{Entry, Ledger, Owner, Totals};
use crate::limit::Limit;
use crate::policy::{Policy, Reservation, Ringwright};
use crate::pool::Pool;
use crate::topology::Location;
use crate::{Address, Error, Result};

pub struct Context {
    pub device: Arc<dyn Device>,
    pub config: Config,
    pub policy: Arc<dyn Policy>,
    /// Where the context's ranks say they are: the device's place, unless a test rig pretends.
    pub location: Location,
    ledger: Mutex<Ledger>,
    /// For each residence; unshared and shared; fused and stepped.
    pub(crate) pools: Mutex<[Weak<Pool>; 8]>,
    communicators: Mutex<Vec<Weak<Health>>>,
}

/// Where memory is, and who else reaches it.
#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub residence: Residence,
    /// Whether other processes map it.
    pub is_shared: bool,
    /// What registering it with NICs takes.
    pub limit: Option<Limit>,
}

impl From<Residence> for Placement {
    fn from(residence: Residence) -> Self {
        Self { residence, is_shared: false, limit: None }
    }
}

/// Memory that goes back to the device, and off the ledger, when it is dropped.
pub struct Allocation {
    context: Arc<Context>,
    address: Address,
    bytes: u64,
    ledger_number: Option<u64>,
    claims: Vec<(Limit, u64)>,
}

impl Context {
    pub fn new(device: Arc<dyn Device>, config: Config) -> Arc<Self> {
        let location = device.info().location;
        Self::with(device, config, Arc::new(Ringwright), location)
    }

    pub fn with(
        device: Arc<dyn Device>,
        config: Config,
        policy: Arc<dyn Policy>,
        location: Location,
    ) -> Arc<Self> {
        Arc::new(Self {
            device,
            config,
            policy,
            location,
            ledger: Mutex::default(),
            pools: Mutex::default(),
            communicators: Mutex::default(),
        })
    }

    pub fn totals(&self) -> Totals {
        self.ledger.lock().totals()
    }

    pub fn read_ledger<T>(&self, read: impl FnOnce(&Ledger) -> T) -> T {
        read(&self.ledger.lock())
    }

    pub fn entries(&self) -> Vec<Entry> {
        self.ledger.lock().entries()
    }

    pub(crate) fn register(&self, health: &Arc<Health>) {
        let mut all = self.communicators.lock();
        if all.len() == all.capacity() {
            all.retain(|each| each.strong_count() > 0);
        }
        all.push(Arc::downgrade(health));
    }

    /// The ranks on this context that have not been destroyed, oldest first.
    pub fn communicators(&self) -> Vec<Arc<Health>> {
        self.communicators.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// How often a block of this size has been asked for.
    pub fn requests_of(&self, bytes: u64) -> u64 {
        *self.ledger.lock().requests_of(bytes)
    }

    pub fn allocate(
        self: &Arc<Self>,
        owner: Owner,
        purpose: &str,
        bytes: u64,
    ) -> Result<Allocation> {
        self.record(
            Entry { owner, purpose: purpose.into(), residence: Residence::Device, count: 1, bytes },
            || self.device.allocate(bytes, Residence::Device),
        )
    }

    /// Takes a reservation's blocks. If they do not fit, the error is that of the first that fails.
    pub fn reserve(self: &Arc<Self>, owner: &Owner, wanted: &Reservation) -> Result<Allocation> {
        let Reservation { purpose, residence, block_bytes, blocks, claim, .. } = *wanted;
        let take = |count| {
            let allocation = self.record(
                Entry {
                    owner: owner.clone(),
                    purpose: purpose.into(),
                    residence,
                    count,
                    bytes: count * block_bytes,
                },
                || self.device.allocate(count * block_bytes, residence),
            )?;
            allocation.claiming(claim.map(|(limit, each)| (limit, count * each)))
        };
        take(blocks).map_err(|error| {
            *self.ledger.lock().requests_of(block_bytes) -= blocks;
            (0..blocks).map(|_| take(1)).collect::<Result<Vec<_>>>().err().unwrap_or(error)
        })
    }

    fn record(
        self: &Arc<Self>,
        entry: Entry,
        obtain: impl FnOnce() -> Result<Address>,
    ) -> Result<Allocation> {
        // Held across the allocation, so that two ranks cannot both take the last of the budget.
        let (mut ledger, bytes) = (self.ledger.lock(), entry.bytes);
        *ledger.requests_of(bytes / entry.count) += entry.count;
        if let Some(budget) = self.config.budget
            && entry.for_library() > 0
            && ledger.totals().library + bytes > budget
        {
            ledger.refused = Some(entry);
            return Err(Error::OverBudget { requested: bytes, budget });
        }
        let address = obtain().inspect_err(|_| ledger.refused = Some(entry.clone()))?;
        Ok(Allocation {
            context: self.clone(),
            address,
            bytes,
            ledger_number: Some(ledger.record(entry)),
            claims: Vec::new(),
        })
    }

    /// An arena or the pool, which only some policies pay for.
    pub(crate) fn allocate_for_lanes(
        self: &Arc<Self>,
        owner: Owner,
        purpose: &str,
        bytes: u64,
        Placement { residence, is_shared, limit }: Placement,
    ) -> Result<Allocation> {
        if !self.policy.pays_for_arenas() {
            return self.allocate_unlisted(bytes, Residence::Host);
        }
        let entry = Entry { owner, purpose: purpose.into(), residence, count: 1, bytes };
        let obtain = || match is_shared {
            true => self.device.allocate_shared(bytes, residence),
            false => self.device.allocate_for_lanes(bytes, residence),
        };
        self.record(entry, obtain)?.claiming(limit.map(|limit| (limit, bytes)))
    }

    /// Fails if `bytes` are more than a quarter of what is left of the budget or of a limit.
    pub(crate) fn require_plenty(
        &self,
        bytes: u64,
        Placement { residence, limit, .. }: Placement,
    ) -> Result<()> {
        if let Some(budget) = self.config.budget.filter(|_| residence == Residence::Device)
            && 4 * bytes > budget.saturating_sub(self.totals().library)
        {
            return Err(Error::OverBudget { requested: bytes, budget });
        }
        limit.into_iter().try_for_each(|limit| {
            self.device.claim(limit, 4 * bytes).map(|()| self.device.unclaim(limit, 4 * bytes))
        })
    }

    /// Memory that is not the ledger's concern: host memory, or a test rig's buffers.
    pub fn allocate_unlisted(
        self: &Arc<Self>,
        bytes: u64,
        residence: Residence,
    ) -> Result<Allocation> {
        self.allocate_placed(bytes, residence.into())
    }

    pub(crate) fn allocate_placed(
        self: &Arc<Self>,
        bytes: u64,
        place: Placement,
    ) -> Result<Allocation> {
        let address = match place.is_shared {
            true => self.device.allocate_shared(bytes, place.residence),
            false => self.device.allocate(bytes, place.residence),
        }?;
        Ok(Allocation {
            context: self.clone(),
            address,
            bytes,
            ledger_number: None,
            claims: Vec::new(),
        })
    }
}

impl Allocation {
    fn claiming(mut self, claims: impl IntoIterator<Item = (Limit, u64)>) -> Result<Self> {
        for (limit, amount) in claims {
            self.context.device.claim(limit, amount)?;
            self.claims.push((limit, amount));
        }
        Ok(self)
    }

    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn range(&self) -> Range<Address> {
        self.address..self.address + self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.context.device.free(self.address);
        self.claims.iter().for_each(|&(limit, amount)| self.context.device.unclaim(limit, amount));
        if let Some(number) = self.ledger_number {
            self.context.ledger.lock().release(number);
        }
    }
}
