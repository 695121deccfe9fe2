//! A device, simulated or real, with the quirks of a driver.

use std::sync::Arc;

use ringwright_engine::device::{
    Device, DeviceInfo, GraphId, Handle, Instrument, Lent, MemoryInfo, Residence, StreamId,
};
use ringwright_engine::launch::{Launch, Seat};
use ringwright_engine::limit::Limit;
use ringwright_engine::{Address, Error, Result};

use super::Quirk;

struct Quirky {
    inner: Arc<dyn Device>,
    quirks: Vec<Quirk>,
}

pub fn wrap(inner: Arc<dyn Device>, quirks: &[Quirk]) -> Arc<dyn Device> {
    if quirks.is_empty() { inner } else { Arc::new(Quirky { inner, quirks: quirks.into() }) }
}

macro_rules! unchanged {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)+) => {$(
        fn $name(&self, $($argument: $type),*) $(-> $result)? {
            self.inner.$name($($argument),*)
        }
    )+};
}

impl Device for Quirky {
    fn export(&self, address: Address, residence: Residence) -> Result<Handle> {
        if residence == Residence::Device && self.quirks.contains(&Quirk::IpcExportFails) {
            return Err(Error::Driver("exporting a memory handle failed: invalid argument".into()));
        }
        self.inner.export(address, residence)
    }

    fn probe(&self, from: Address, to: Address, residence: Residence) -> Result<()> {
        let has = |quirk| residence == Residence::Device && self.quirks.contains(&quirk);
        if has(Quirk::AcsHang) {
            return Err(Error::Driver("a test copy to another GPU never finished".into()));
        }
        if has(Quirk::PeerWritesDropped) { Ok(()) } else { self.inner.probe(from, to, residence) }
    }

    unchanged! {
        info() -> &DeviceInfo;
        memory() -> Result<MemoryInfo>;
        allocate(bytes: u64, residence: Residence) -> Result<Address>;
        allocate_for_lanes(bytes: u64, residence: Residence) -> Result<Address>;
        allocate_shared(bytes: u64, residence: Residence) -> Result<Address>;
        seal(address: Address);
        close(address: Address);
        free(address: Address);
        import(handle: &Handle) -> Result<Address>;
        lend(address: Address) -> Option<Lent>;
        serial_of(address: Address) -> Option<u64>;
        claim(limit: Limit, amount: u64) -> Result<()>;
        unclaim(limit: Limit, amount: u64);
        is_shareable(address: Address) -> bool;
        zero(address: Address, bytes: u64) -> Result<()>;
        write(address: Address, data: &[u8]) -> Result<()>;
        read(address: Address, data: &mut [u8]) -> Result<()>;
        read_words(address: Address, words: &mut [u64]) -> Result<()>;
        write_word(address: Address, word: u64) -> Result<()>;
        load_word(address: Address) -> u64;
        store_word(address: Address, value: u64);
        create_stream() -> Result<StreamId>;
        destroy_stream(stream: StreamId);
        launch(stream: StreamId, launch: &Launch) -> Result<()>;
        retire(seat: &Seat);
        instrument(stream: StreamId, instrument: Instrument) -> Result<()>;
        order(earlier: StreamId, later: StreamId) -> Result<()>;
        poll(stream: StreamId) -> Result<bool>;
        help();
        begin_capture(stream: StreamId) -> Result<()>;
        is_capturing(stream: StreamId) -> bool;
        end_capture(stream: StreamId) -> Result<GraphId>;
        replay(graph: GraphId, stream: StreamId) -> Result<()>;
        destroy_graph(graph: GraphId);
    }
}
