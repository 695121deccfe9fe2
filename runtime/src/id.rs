//! The names by which ranks find each other.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

use ringwright_engine::bootstrap::Rendezvous;
use ringwright_net::ID_BYTES;

use crate::{Result, Transport};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Name {
    Local(u64),
    Shared([u8; ID_BYTES]),
}

/// Names a communicator that is yet to be created. One rank makes it and hands it to the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CommunicatorId(Name);

/// It never shows the secret.
impl fmt::Debug for CommunicatorId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommunicatorId").finish_non_exhaustive()
    }
}

impl CommunicatorId {
    /// An id for threads of this process. It opens no network socket.
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(Name::Local(NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    /// An id for threads of this process, with a network only if the transport needs one.
    pub fn for_transport(transport: Transport) -> Result<Self> {
        if transport.is_network() {
            return Self::new_shared().map(Self::from_bytes);
        }
        Ok(Self::unique())
    }

    /// The bytes of an id for any processes, which holds this one's addresses and a secret. This
    /// process must live until all ranks have joined.
    pub fn new_shared() -> Result<[u8; ID_BYTES]> {
        ringwright_net::new_id()
    }

    /// The id that [`Self::new_shared`] has made.
    pub fn from_bytes(bytes: [u8; ID_BYTES]) -> Self {
        Self(Name::Shared(bytes))
    }

    /// The engine's id, and where its ranks meet.
    #[doc(hidden)]
    pub fn resolve(&self) -> Result<(u128, Arc<Rendezvous>)> {
        static LOCAL: LazyLock<Arc<Rendezvous>> = LazyLock::new(Arc::default);
        match &self.0 {
            Name::Local(number) => Ok(((*number).into(), LOCAL.clone())),
            Name::Shared(bytes) => ringwright_net::join(bytes)
                .map(|(id, bootstrap)| (id, Rendezvous::through(bootstrap))),
        }
    }
}
