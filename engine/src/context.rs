//! A device together with what its communicators share: settings, the ledger and the pool.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::arena::POOL_UNIT;
use crate::config::Config;
use crate::device::{Device, Residence};
use crate::ledger::{Entry, Ledger, Owner, Totals};
use crate::policy::{Policy, Ringwright};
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
        // Held across the allocation, so that two ranks cannot both take the last of the budget.
        let mut ledger = self.ledger.lock();
        *ledger.requests_of(bytes) += 1;
        if let Some(budget) = self.config.budget
            && owner != Owner::User
            && ledger.totals().library + bytes > budget
        {
            return Err(Error::OverBudget { requested: bytes, budget });
        }
        let address = self.device.allocate(bytes, Residence::Device)?;
        let ledger_number =
            Some(ledger.record(Entry { owner, purpose: purpose.into(), count: 1, bytes }));
        Ok(Allocation { context: self.clone(), address, bytes, ledger_number })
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
            match self.allocate(Owner::Shared, "staging pool", units * POOL_UNIT) {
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
