//! Connections over one libfabric endpoint, which tags keep apart.
//!
//! A message is a tagged send. For bulk data the sender only says where it is; the receiver reads
//! it by RMA, straight into its place, and acknowledges it. No peer can thus write a rank's memory
//! after that rank has failed.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use ringwright_types::{Address, Result};

use super::domain::{Domain, Operation, RemoteRange, refused};
use crate::nic::{Buffer, Connection, MAX_POSTED, MemoryDesc, Nic, Opening, Traffic};

/// A tag has a connection's number above a transfer's. Slingshot's tags have 48 bits.
const NUMBER_BITS: u32 = 24;
/// A receiver's transfers stay while it acknowledges them.
const SLOTS: usize = 2 * MAX_POSTED;

/// What a bulk send tells its receiver.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Descriptor {
    source: RemoteRange,
    acknowledgement_tag: u64,
    /// The acknowledgement, and what a flush reads. Nobody looks at it.
    spare: u64,
}

pub struct OfiNic {
    domain: Arc<Mutex<Domain>>,
    /// The address of its own endpoint, if a GPU's memory needs a flush.
    flushes_through: Option<u64>,
    last_connection: u64,
}

impl OfiNic {
    pub fn new(mut domain: Domain, needs_flush: bool) -> Result<Self> {
        let own_name = domain.name.clone();
        let flushes_through = needs_flush.then(|| domain.resolve(&own_name)).transpose()?;
        Ok(Self { domain: Arc::new(Mutex::new(domain)), flushes_through, last_connection: 0 })
    }

    /// The first of the tags that a connection has at this endpoint.
    fn new_tags(&mut self) -> u64 {
        self.last_connection = (self.last_connection + 1) % (1 << NUMBER_BITS);
        self.last_connection << NUMBER_BITS
    }

    fn open(&mut self, steps: &'static [Step], peer: &[u8], tags: u64) -> Result<Box<dyn Opening>> {
        let acknowledgement_tags = self.new_tags();
        let mut domain = self.domain.lock();
        let peer = domain.resolve(peer)?;
        // It is never freed, since a provider may finish an abandoned operation at any time.
        let slots = Box::leak(Box::new([Descriptor::default(); SLOTS]));
        let memory = MemoryDesc {
            address: slots.as_mut_ptr().expose_provenance() as Address,
            bytes: size_of_val(slots) as u64,
            is_on_gpu: false,
            dmabuf: None,
        };
        // SAFETY: the memory is never freed.
        unsafe { domain.register(&memory) }?;
        Ok(Box::new(Some(OfiConnection {
            domain: self.domain.clone(),
            steps,
            peer,
            tags,
            acknowledgement_tags,
            flushes_through: self.flushes_through,
            slots: memory.address,
            transfers: VecDeque::new(),
            posted: 0,
        })))
    }
}

impl Nic for OfiNic {
    fn address(&self) -> Vec<u8> {
        self.domain.lock().name.clone()
    }

    fn listen(&mut self, traffic: Traffic, caller: &[u8]) -> Result<(Box<dyn Opening>, Vec<u8>)> {
        let steps: &[Step] = match traffic {
            Traffic::Messages => &[Step::ReceiveMessage],
            Traffic::Bulk => &[Step::ReceiveDescriptor, Step::Read, Step::Flush, Step::Acknowledge],
        };
        let tags = self.new_tags();
        Ok((self.open(steps, caller, tags)?, [&tags.to_le_bytes()[..], &self.address()].concat()))
    }

    fn connect(&mut self, traffic: Traffic, handle: &[u8]) -> Result<Box<dyn Opening>> {
        let steps: &[Step] = match traffic {
            Traffic::Messages => &[Step::SendMessage],
            Traffic::Bulk => &[Step::SendDescriptor, Step::AwaitAcknowledgement],
        };
        let (tags, name) =
            handle.split_first_chunk().ok_or_else(|| refused("a peer has another network"))?;
        self.open(steps, name, u64::from_le_bytes(*tags))
    }

    fn progress(&mut self) -> Result<()> {
        self.domain.lock().progress()
    }
}

/// The provider connects by itself, at the first send.
impl Opening for Option<OfiConnection> {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(self.take().map(|connection| Box::new(connection) as Box<dyn Connection>))
    }
}

/// A transfer is a sequence of these, each of which is one operation.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    SendMessage,
    ReceiveMessage,
    SendDescriptor,
    AwaitAcknowledgement,
    ReceiveDescriptor,
    Read,
    /// Reading a word back through the NIC shows that its writes have reached the GPU.
    Flush,
    Acknowledge,
}

struct Transfer {
    number: u64,
    buffer: Buffer,
    /// The steps that are left, and the operation of the first if it has been started.
    steps: &'static [Step],
    operation: Option<usize>,
    is_reported: bool,
}

struct OfiConnection {
    domain: Arc<Mutex<Domain>>,
    steps: &'static [Step],
    peer: u64,
    /// The first of its tags at the receiver, and at the sender.
    tags: u64,
    acknowledgement_tags: u64,
    flushes_through: Option<u64>,
    /// The address of a [`Descriptor`] for each transfer.
    slots: Address,
    transfers: VecDeque<Transfer>,
    posted: u64,
}

impl OfiConnection {
    /// The operation of a transfer's next step and its buffer, or `None` if the step is not needed.
    fn operation(&self, domain: &Domain, transfer: &Transfer) -> Option<(Operation, Buffer)> {
        let peer = self.peer;
        let number = transfer.number % (1 << NUMBER_BITS);
        let tag = self.tags | number;
        let acknowledgement_tag = self.acknowledgement_tags | number;
        let bytes = size_of::<Descriptor>() as u64;
        let address = self.slots + transfer.number % SLOTS as u64 * bytes;
        let slot = Buffer { address, bytes, is_on_gpu: false, registration: self.slots };
        let spare = Buffer {
            address: address + std::mem::offset_of!(Descriptor, spare) as u64,
            bytes: 8,
            ..slot
        };
        // SAFETY: the slot is this transfer's, and none of its operations is running.
        let descriptor = unsafe { &mut *ringwright_os::raw::pointer(address).cast::<Descriptor>() };
        Some(match transfer.steps[0] {
            Step::SendMessage => (Operation::Send { peer, tag }, transfer.buffer),
            Step::ReceiveMessage => (Operation::Receive { tag }, transfer.buffer),
            Step::SendDescriptor => {
                let source = domain.remote_range(&transfer.buffer);
                *descriptor = Descriptor { source, acknowledgement_tag, spare: 0 };
                (Operation::Send { peer, tag }, slot)
            }
            Step::AwaitAcknowledgement => (Operation::Receive { tag: acknowledgement_tag }, spare),
            Step::ReceiveDescriptor => (Operation::Receive { tag }, slot),
            Step::Read => (Operation::Read { peer, source: descriptor.source }, transfer.buffer),
            Step::Flush => {
                let peer = self.flushes_through.filter(|_| transfer.buffer.is_on_gpu)?;
                let source = domain.remote_range(&transfer.buffer);
                (Operation::Read { peer, source }, Buffer { bytes: 1, ..spare })
            }
            Step::Acknowledge => {
                (Operation::Send { peer, tag: descriptor.acknowledgement_tag }, spare)
            }
        })
    }

    fn advance(&self, domain: &mut Domain, transfer: &mut Transfer) -> Result<()> {
        while let Some((&step, rest)) = transfer.steps.split_first() {
            if let Some(operation) = transfer.operation {
                let Some(result) = domain.take_result(operation) else { return Ok(()) };
                transfer.operation = None;
                let received = result?;
                if step == Step::ReceiveMessage {
                    transfer.buffer.bytes = received;
                }
            } else if let Some((operation, buffer)) = self.operation(domain, transfer) {
                // SAFETY: the buffer has been posted, or is the transfer's slot.
                transfer.operation = unsafe { domain.start(operation, &buffer) }?;
                return Ok(());
            }
            transfer.steps = rest;
        }
        Ok(())
    }

    fn advance_all(&mut self) -> Result<()> {
        let mut transfers = std::mem::take(&mut self.transfers);
        let mut domain = self.domain.lock();
        let result =
            transfers.iter_mut().try_for_each(|transfer| self.advance(&mut domain, transfer));
        while transfers
            .pop_front_if(|oldest| oldest.is_reported && oldest.steps.is_empty())
            .is_some()
        {}
        self.transfers = transfers;
        result
    }
}

impl Connection for OfiConnection {
    unsafe fn register(&mut self, memory: &MemoryDesc) -> Result<u64> {
        // SAFETY: as the caller promises.
        unsafe { self.domain.lock().register(memory) }
    }

    fn deregister(&mut self, registration: u64) {
        self.domain.lock().deregister(registration);
    }

    unsafe fn post(&mut self, buffer: Buffer) -> Result<bool> {
        self.advance_all()?;
        // The proxy takes a posted message for one that is on its way.
        let is_blocked =
            |last: &Transfer| last.steps == [Step::SendMessage] && last.operation.is_none();
        if self.transfers.len() == SLOTS {
            return Ok(false);
        }
        let Self { posted: number, steps, .. } = *self;
        self.transfers.push_back(Transfer {
            number,
            buffer,
            steps,
            operation: None,
            is_reported: false,
        });
        self.advance_all()?;
        if self.transfers.pop_back_if(|last| is_blocked(last)).is_some() {
            return Ok(false);
        }
        self.posted += 1;
        Ok(true)
    }

    fn poll(&mut self) -> Result<Option<u64>> {
        self.advance_all()?;
        let oldest = self.transfers.iter_mut().find(|transfer| !transfer.is_reported);
        let finished = oldest.filter(|oldest| matches!(oldest.steps, [] | [Step::Acknowledge]));
        Ok(finished.map(|transfer| {
            transfer.is_reported = true;
            transfer.buffer.bytes
        }))
    }

    fn reports_its_end(&self) -> bool {
        false
    }
}

impl Drop for OfiConnection {
    fn drop(&mut self) {
        let mut domain = self.domain.lock();
        for operation in self.transfers.iter().filter_map(|transfer| transfer.operation) {
            domain.abandon(operation);
        }
        domain.deregister(self.slots);
    }
}
