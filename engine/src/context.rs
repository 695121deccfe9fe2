//! A device together with what its communicators share: settings, the ledger and the pool.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::arena::POOL_UNIT;
use crate::config::Config;
use crate::device::{Device, Residence};
use crate::ledger::{Entry, Ledger, Owner, Totals};
use crate::policy::{Policy, Reservation, Ringwright};
use crate::topology::Location;
use crate::units::GIB;
use crate::{Address, Error, Result};

/// The claim bits of a larger pool would not be searched quickly.
const MAX_POOL: u64 = 4 * GIB;

pub struct Context {
    pub device: Arc<dyn Device>,
    pub config: Config,
    pub policy: Arc<dyn Policy>,
    /// Where the context's ranks say they are: the device's place, unless a test rig pretends.
    pub location: Location,
    ledger: Mutex<Ledger>,
    pool: Mutex<Weak<Allocation>>,
}

/// Memory that goes back to the device, and off the ledger, when it is dropped.
pub struct Allocation {
    context: Arc<Context>,
    address: Address,
    bytes: u64,
    ledger_number: Option<u64>,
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
            pool: Mutex::default(),
        })
    }

    pub fn totals(&self) -> Totals {
        self.ledger.lock().totals()
    }

    pub fn entries_at_peak(&self) -> Vec<Entry> {
        self.ledger.lock().entries_at_peak()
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
        self.record(Entry {
            owner,
            purpose: purpose.into(),
            residence: Residence::Device,
            count: 1,
            bytes,
        })
    }

    /// Takes a reservation's blocks. If they do not fit, the error is that of the first that fails.
    pub fn reserve(self: &Arc<Self>, owner: &Owner, wanted: &Reservation) -> Result<Allocation> {
        let Reservation { purpose, residence, block_bytes, blocks, .. } = *wanted;
        let take = |count| {
            self.record(Entry {
                owner: owner.clone(),
                purpose: purpose.into(),
                residence,
                count,
                bytes: count * block_bytes,
            })
        };
        take(blocks).map_err(|error| {
            *self.ledger.lock().requests_of(block_bytes) -= blocks;
            (0..blocks).map(|_| take(1)).collect::<Result<Vec<_>>>().err().unwrap_or(error)
        })
    }

    fn record(self: &Arc<Self>, entry: Entry) -> Result<Allocation> {
        // Held across the allocation, so that two ranks cannot both take the last of the budget.
        let (mut ledger, bytes) = (self.ledger.lock(), entry.bytes);
        *ledger.requests_of(bytes / entry.count) += entry.count;
        if let Some(budget) = self.config.budget
            && entry.for_library() > 0
            && ledger.totals().library + bytes > budget
        {
            return Err(Error::OverBudget { requested: bytes, budget });
        }
        let address = self.device.allocate(bytes, entry.residence)?;
        Ok(Allocation {
            context: self.clone(),
            address,
            bytes,
            ledger_number: Some(ledger.record(entry)),
        })
    }

    /// An arena or the pool, which only some policies pay for.
    pub(crate) fn allocate_for_lanes(
        self: &Arc<Self>,
        owner: Owner,
        purpose: &str,
        bytes: u64,
    ) -> Result<Allocation> {
        match self.policy.pays_for_arenas() {
            true => self.allocate(owner, purpose, bytes),
            false => self.allocate_unlisted(bytes, Residence::Host),
        }
    }

    /// Memory that is not the ledger's concern: host memory, or a test rig's buffers.
    pub fn allocate_unlisted(
        self: &Arc<Self>,
        bytes: u64,
        residence: Residence,
    ) -> Result<Allocation> {
        let address = self.device.allocate(bytes, residence)?;
        Ok(Allocation { context: self.clone(), address, bytes, ledger_number: None })
    }

    /// The staging pool, which lives as long as a communicator holds it. It takes at most half of
    /// the budget and shrinks to what fits; without one, communicators stage through their arenas.
    pub(crate) fn pool(self: &Arc<Self>) -> Result<Option<Arc<Allocation>>> {
        let mut shared = self.pool.lock();
        if let Some(pool) = shared.upgrade() {
            return Ok(Some(pool));
        }
        let most = self.config.budget.map_or(MAX_POOL, |budget| MAX_POOL.min(budget / 2));
        let mut units = self.config.pool_bytes.min(most) / POOL_UNIT;
        while units >= 2 {
            match self.allocate_for_lanes(Owner::Shared, "staging pool", units * POOL_UNIT) {
                Ok(pool) => {
                    self.device.zero(pool.address, units.div_ceil(64) * 8)?;
                    let pool = Arc::new(pool);
                    *shared = Arc::downgrade(&pool);
                    return Ok(Some(pool));
                }
                Err(error) if error.is_memory() => units /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}

impl Allocation {
    pub fn address(&self) -> Address {
        self.address
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.context.device.free(self.address);
        if let Some(number) = self.ledger_number {
            self.context.ledger.lock().release(number);
        }
    }
}
