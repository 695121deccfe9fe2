//! Where a rank runs: a GPU with the program's streams, or the host, where calls end before they return.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ringwright_engine::arithmetic::Factor;
use ringwright_engine::comm::Context;
use ringwright_engine::hal::StreamId;
use ringwright_engine::protocol::MemoryKind;
use ringwright_runtime::internal::{Gpu, LaunchOrder, Vendor};
use ringwright_runtime::{Backend, Device, Error, Launcher, Stream, config_from_env};
use ringwright_types::{Address, Result};

pub struct DeviceContext {
    pub ordinal: usize,
    pub device: Device,
    gpu: Option<Arc<Gpu>>,
    /// The rank in, and the size of, the largest communicator so far.
    largest: Mutex<(u32, u32)>,
}

/// That of the open places. Finding it searches the loader's path, which is too slow for every set-up.
static VENDOR: OnceLock<Option<Vendor>> = OnceLock::new();

/// `None` for the host.
fn vendor() -> Result<Option<Vendor>> {
    if let Some(&vendor) = VENDOR.get() {
        return Ok(vendor);
    }
    match Backend::from_env()? {
        None => Ok(Some(Vendor::of_program())),
        Some(Backend::Host) => Ok(None),
        Some(Backend::Cuda) => Ok(Some(Vendor::Nvidia)),
        Some(Backend::Hip) => Ok(Some(Vendor::Amd)),
        Some(other) => Err(Error::Invalid(format!(
            "RINGWRIGHT_BACKEND: NCCL's interface has no streams of {other}"
        ))),
    }
}

impl DeviceContext {
    /// The calling thread's.
    pub fn current() -> Result<&'static Self> {
        Self::numbered(vendor()?.map_or(Ok(0), Vendor::current_device)?)
    }

    pub fn numbered(ordinal: usize) -> Result<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static DeviceContext>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(place) = open.get(&ordinal).filter(|place| !place.device.is_inherited()) {
            return Ok(place);
        }
        let mut config = config_from_env()?;
        // The framework has a deadline of its own, and aborts.
        config.timeout.take_if(|_| {
            std::env::var_os("RINGWRIGHT_TIMEOUT").is_none_or(|value| value.is_empty())
        });
        let vendor = vendor()?;
        let gpu = vendor.map(|vendor| Gpu::open(vendor, ordinal).map(Arc::new)).transpose()?;
        VENDOR.get_or_init(|| vendor);
        let device = match &gpu {
            Some(gpu) => Device::from_context(Context::new(gpu.clone(), config)),
            None => Device::open(Backend::Host, 0, config)?,
        };
        let place = Box::leak(Box::new(Self { ordinal, device, gpu, largest: Mutex::default() }));
        open.insert(ordinal, place);
        Ok(place)
    }

    /// The number by which people know a rank that joins here, and whether it joins the job's world.
    pub fn world_rank(&self, rank: u32, ranks: u32) -> (u32, bool) {
        let mut largest = self.largest.lock();
        let is_largest = ranks > largest.1;
        if ranks >= largest.1 {
            *largest = (rank, ranks);
        }
        match Launcher::rank_and_size().filter(|seat| seat.1 >= largest.1) {
            Some((launched, all)) => (launched, is_largest && ranks == all),
            None => (largest.0, is_largest),
        }
    }

    fn raw(&self) -> &dyn ringwright_engine::hal::Device {
        &*self.device.context().device
    }

    pub fn allocate(&self, bytes: u64) -> Result<Address> {
        match &self.gpu {
            Some(gpu) => gpu.allocate_for_program(bytes),
            None => self
                .raw()
                .allocator()
                .allocate(&ringwright_engine::hal::AllocDesc::private(bytes, MemoryKind::Host)),
        }
    }

    pub fn free(&self, address: Address) -> Result<()> {
        let Some(gpu) = &self.gpu else {
            unsafe { self.raw().allocator().free(address) };
            return Ok(());
        };
        gpu.free_for_program(address)
    }

    /// Records one of the program's events. The host has none.
    pub fn record(&self, event: u64, stream: StreamId) -> Result<()> {
        self.gpu.as_ref().map_or(Ok(()), |gpu| gpu.record_for_program(event, stream))
    }

    /// A factor as a call needs it. A GPU reads one in memory as the call runs, and the host now.
    pub fn factor(&self, factor: Factor, bytes: usize) -> Result<Factor> {
        let (None, Factor::At(address)) = (&self.gpu, factor) else { return Ok(factor) };
        let mut word = [0; 8];
        unsafe { self.raw().allocator().read(address, &mut word[..bytes]) }?;
        Ok(Factor::Bits(u64::from_le_bytes(word)))
    }

    pub fn stream_binding(&'static self) -> Result<StreamBinding> {
        self.gpu.as_ref().map_or_else(
            || self.device.stream().map(|stream| StreamBinding::Own(self, stream)),
            |gpu| LaunchOrder::new(gpu).map(|sequencer| StreamBinding::Program(self, sequencer)),
        )
    }
}

/// The order in which one communicator's calls run.
pub enum StreamBinding {
    Program(&'static DeviceContext, LaunchOrder),
    Own(&'static DeviceContext, Stream),
}

impl StreamBinding {
    /// `launch` gets a stream that comes after all of `streams`, and that they all then wait for.
    pub fn run(
        &self,
        streams: &[StreamId],
        launch: impl FnOnce(StreamId) -> Result<()>,
    ) -> Result<()> {
        match (self, streams) {
            (Self::Program(place, sequencer), &[first, ref others @ ..]) => {
                others
                    .iter()
                    .try_for_each(|&other| place.raw().queue().stream_wait_stream(other, first))?;
                sequencer.run(first, || launch(first))?;
                others
                    .iter()
                    .try_for_each(|&other| place.raw().queue().stream_wait_stream(first, other))
            }
            (Self::Program(..), []) => Ok(()),
            (Self::Own(_, stream), _) => launch(StreamId(stream.handle())),
        }
    }

    pub fn is_idle(&self) -> Result<bool> {
        match self {
            Self::Program(_, sequencer) => sequencer.is_idle(),
            Self::Own(place, stream) => place.raw().queue().poll(StreamId(stream.handle())),
        }
    }

    /// Whether the caller has no stream by which to wait for a call.
    pub fn is_synchronous(&self) -> bool {
        matches!(self, Self::Own(..))
    }

    /// Whether nothing runs, or can run again.
    pub fn is_over(&self) -> bool {
        self.is_idle() != Ok(false)
            && !matches!(self, Self::Program(_, sequencer) if sequencer.is_in_graphs())
    }
}
