//! The cluster's memory: one sparse address space, and a budget for each GPU.

use std::num::NonZeroU64;

use ringwright_types::{Address, Error, Result};
use rustc_hash::FxHashMap;

const PAGE: u64 = 16 << 10;

struct Block {
    start: Address,
    /// The address after its last byte, or `None` once it is freed.
    end: Option<NonZeroU64>,
    /// The GPU whose budget pays for it.
    charged_to: Option<u32>,
}

/// Untouched memory reads as zeros and costs nothing. Addresses are never reused.
pub struct Memory {
    /// In order of address. Freed ones are swept out when they are half of all.
    blocks: Vec<Block>,
    freed: usize,
    next: Address,
    pub free: Vec<u64>,
    pages: FxHashMap<u64, Box<[u8]>>,
    /// Semaphores and counters, which are never read as bytes.
    words: FxHashMap<Address, u64>,
    words_after_sweep: usize,
}

impl Memory {
    pub fn new(free: Vec<u64>) -> Self {
        Self {
            blocks: Vec::new(),
            freed: 0,
            next: PAGE,
            free,
            pages: FxHashMap::default(),
            words: FxHashMap::default(),
            words_after_sweep: 1024,
        }
    }

    pub fn allocate(&mut self, bytes: u64, charged_to: Option<u32>) -> Result<Address> {
        let full = Error::OutOfMemory { requested: bytes };
        let address = self.next;
        let end = self.next + (bytes + 1).next_multiple_of(PAGE);
        if end >> ringwright_engine::protocol::layout::TAG_SHIFT != 0 {
            return Err(Error::Driver("the simulation has used up its 64 PiB of addresses".into()));
        }
        if let Some(gpu) = charged_to {
            self.free[gpu as usize] = self.free[gpu as usize].checked_sub(bytes).ok_or(full)?;
        }
        self.next = end;
        self.blocks.push(Block {
            start: address,
            end: NonZeroU64::new(address + bytes),
            charged_to,
        });
        Ok(address)
    }

    pub fn release(&mut self, address: Address) {
        let Ok(place) = self.blocks.binary_search_by_key(&address, |block| block.start) else {
            return;
        };
        let Some(end) = self.blocks[place].end.take() else { return };
        let bytes = end.get() - address;
        if let Some(gpu) = self.blocks[place].charged_to {
            self.free[gpu as usize] += bytes;
        }
        self.freed += 1;
        if 2 * self.freed > self.blocks.len() {
            self.blocks.retain(|block| block.end.is_some());
            self.freed = 0;
        }
        self.forget_pages(address / PAGE..(address + bytes).div_ceil(PAGE));
        if self.words.len() > 2 * self.words_after_sweep {
            let mut words = std::mem::take(&mut self.words);
            words.retain(|&word, _| self.check(word, 8).is_ok());
            self.words_after_sweep = words.len().max(1024);
            self.words = words;
        }
    }

    fn forget_pages(&mut self, pages: std::ops::Range<u64>) {
        if pages.end - pages.start > self.pages.len() as u64 {
            self.pages.retain(|page, _| !pages.contains(page));
        } else {
            for page in pages {
                drop(self.pages.remove(&page));
            }
        }
    }

    /// The last block that starts at or before `address`, with its end, unless it is freed.
    fn block_before(&self, address: Address) -> Option<(&Block, Address)> {
        let after = self.blocks.partition_point(|block| block.start <= address);
        let block = self.blocks[..after].last()?;
        Some((block, block.end?.get()))
    }

    /// Fails as a GPU would on a range that is not within one live allocation.
    pub fn check(&self, address: Address, bytes: u64) -> Result<()> {
        match self.block_before(address) {
            Some((_, end)) if address + bytes <= end => Ok(()),
            _ => Err(Error::Driver(format!("illegal access to {bytes} bytes at {address:#x}"))),
        }
    }

    /// The start and the size of the live block of device memory that holds `address`.
    pub fn device_block(&self, address: Address) -> Option<(Address, u64)> {
        let (block, end) = self.block_before(address)?;
        (block.charged_to.is_some() && address < end).then_some((block.start, end - block.start))
    }

    pub fn live_blocks(&self) -> usize {
        self.blocks.len() - self.freed
    }

    /// The page, the range within it and the offset in the whole, for each piece of a range.
    fn pieces(
        address: Address,
        bytes: usize,
    ) -> impl Iterator<Item = (u64, std::ops::Range<usize>, usize)> {
        let end = address + bytes as u64;
        (address / PAGE..end.div_ceil(PAGE)).map(move |page| {
            let from = address.max(page * PAGE);
            let to = end.min((page + 1) * PAGE);
            (
                page,
                (from - page * PAGE) as usize..(to - page * PAGE) as usize,
                (from - address) as usize,
            )
        })
    }

    pub fn read(&self, address: Address, data: &mut [u8]) -> Result<()> {
        self.check(address, data.len() as u64)?;
        for (page, within, offset) in Self::pieces(address, data.len()) {
            let target = &mut data[offset..][..within.len()];
            match self.pages.get(&page) {
                Some(page) => target.copy_from_slice(&page[within]),
                None => target.fill(0),
            }
        }
        Ok(())
    }

    pub fn bytes(&self, address: Address, bytes: u64) -> Result<Vec<u8>> {
        let mut data = vec![0; bytes as usize];
        self.read(address, &mut data)?;
        Ok(data)
    }

    pub fn write(&mut self, address: Address, data: &[u8]) -> Result<()> {
        self.check(address, data.len() as u64)?;
        for (page, within, offset) in Self::pieces(address, data.len()) {
            let page = self.pages.entry(page).or_insert_with(|| vec![0; PAGE as usize].into());
            page[within.clone()].copy_from_slice(&data[offset..][..within.len()]);
        }
        Ok(())
    }

    pub fn zero(&mut self, address: Address, bytes: u64) -> Result<()> {
        self.check(address, bytes)?;
        if !self.pages.is_empty() {
            for (page, within, _) in Self::pieces(address, bytes as usize) {
                self.pages.entry(page).and_modify(|page| page[within].fill(0));
            }
        }
        Ok(())
    }

    pub fn add(&mut self, address: Address, amount: u64) -> Result<()> {
        self.set_word(address, self.word(address).wrapping_add(amount));
        self.check(address, 8)
    }

    pub fn word(&self, address: Address) -> u64 {
        self.words.get(&address).copied().unwrap_or(0)
    }

    pub fn set_word(&mut self, address: Address, value: u64) {
        if value == 0 {
            self.words.remove(&address);
        } else {
            self.words.insert(address, value);
        }
    }
}
