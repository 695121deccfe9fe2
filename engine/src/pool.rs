//! A device's staging pool, which its communicators share.

use std::sync::Arc;

use crate::arena::POOL_UNIT;
use crate::context::{Allocation, Context, Placement};
use crate::device::Residence;
use crate::ledger::Owner;
use crate::units::GIB;
use crate::{Address, Result};

/// The claim bits of a larger pool would not be searched quickly.
const MAX_BYTES: u64 = 4 * GIB;

pub(crate) struct Pool {
    pub memory: Allocation,
    /// Lanes on the host cannot claim in a device's memory.
    host_claims: Option<Allocation>,
}

impl Pool {
    /// Where there is a bit for each unit.
    pub fn claims(&self) -> Address {
        self.host_claims.as_ref().unwrap_or(&self.memory).address()
    }

    /// The units that channels can claim.
    pub fn units(&self) -> u32 {
        (self.memory.bytes() / POOL_UNIT - 1) as u32
    }
}

impl Context {
    /// Bytes of the pools that channels have claimed.
    pub fn pool_in_use(&self) -> Result<u64> {
        let pools: Vec<_> = self.pools.lock().iter().filter_map(|pool| pool.upgrade()).collect();
        let claimed = |pool: &Arc<Pool>| {
            let mut bits = vec![0; pool.units().div_ceil(64) as usize];
            self.device.read_words(pool.claims(), &mut bits)?;
            Ok(bits.iter().map(|word| u64::from(word.count_ones()) * POOL_UNIT).sum::<u64>())
        };
        pools.iter().map(claimed).sum()
    }

    /// The pool lives as long as a communicator holds it. It takes at most half of the budget and
    /// shrinks to what fits; without one, communicators stage through their arenas. Each retry
    /// quarters it, since what it takes may be what other ranks' arenas lack.
    pub(crate) fn pool(
        self: &Arc<Self>,
        place: Placement,
        is_stepped: bool,
        retries: u32,
    ) -> Result<Option<Arc<Pool>>> {
        let kind = [place.residence == Residence::Host, place.is_shared, is_stepped];
        let shared =
            &mut self.pools.lock()[kind.iter().fold(0, |at, &bit| 2 * at + usize::from(bit))];
        if let Some(pool) = shared.upgrade() {
            return Ok(Some(pool));
        }
        let most = self.config.budget.map_or(MAX_BYTES, |budget| MAX_BYTES.min(budget / 2));
        let mut bytes = self.config.pool_bytes.min(most) >> (2 * retries);
        while bytes >= 2 * POOL_UNIT {
            // The budget has had its say above.
            let limit = place.limit.filter(|_| self.policy.pays_for_arenas());
            let plenty = self.require_plenty(bytes, Placement { limit, ..Residence::Host.into() });
            match plenty
                .and_then(|()| self.allocate_for_lanes(Owner::Shared, "staging pool", bytes, place))
            {
                Ok(memory) => {
                    let claim_bytes = (bytes / POOL_UNIT).div_ceil(64) * 8;
                    let host_claims =
                        is_stepped.then(|| self.allocate_unlisted(claim_bytes, Residence::Host));
                    let pool = Arc::new(Pool { memory, host_claims: host_claims.transpose()? });
                    self.device.zero(pool.claims(), claim_bytes)?;
                    *shared = Arc::downgrade(&pool);
                    return Ok(Some(pool));
                }
                Err(error) if error.is_memory() => bytes /= 2,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }
}
