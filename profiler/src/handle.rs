//! What NCCL is given for a context or an event. It holds numbers and no address, so that a late
//! event, or one from another process, can do no harm.

use crate::abi::Pointer;

/// No address has these bits set.
const TAG: u64 = 0xa5 << 56;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Communicator,
    Call,
    Channel,
    Send,
    SendStep,
    /// The program's call, or group of calls, from its start until it returns.
    Api,
    /// A captured call whose replays are not followed.
    SkippedCall,
    /// The first call after such a one, whose channels NCCL will not report.
    CallWithoutChannels,
}

const KINDS: [Kind; 8] = [
    Kind::Communicator,
    Kind::Call,
    Kind::Channel,
    Kind::Send,
    Kind::SendStep,
    Kind::Api,
    Kind::SkippedCall,
    Kind::CallWithoutChannels,
];

#[derive(Clone, Copy)]
pub struct Handle {
    pub kind: Kind,
    /// Its place in the table of communicators, which has 12 bits.
    pub communicator: u16,
    pub channel: u8,
    /// The low bits of a call's number, or a peer.
    pub number: u32,
}

impl Handle {
    pub fn of_communicator(communicator: u16) -> Self {
        Self { kind: Kind::Communicator, communicator, channel: 0, number: 0 }
    }

    pub fn pointer(self) -> Pointer {
        let fields = (self.kind as u64) << 52
            | u64::from(self.communicator) << 40
            | u64::from(self.channel) << 32;
        std::ptr::without_provenance_mut((TAG | fields | u64::from(self.number)) as usize)
    }

    pub fn from_pointer(pointer: Pointer) -> Option<Self> {
        let word = Some(pointer.addr() as u64).filter(|word| word >> 56 == TAG >> 56)?;
        Some(Self {
            kind: *KINDS.get((word >> 52) as usize & 0xf)?,
            communicator: (word >> 40) as u16 & 0xfff,
            channel: (word >> 32) as u8,
            number: word as u32,
        })
    }
}
