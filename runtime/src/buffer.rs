//! Typed device memory.

use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use ringwright_engine::memory::Allocation;
use ringwright_engine::memory::ledger::Owner;
use ringwright_types::units::MAX_BYTES;
use ringwright_types::{Address, require};

use crate::stream::{Held, Resource};
use crate::{Device, Element, Error, Result};

/// Memory on a device. It stays alive until the calls that use it have finished.
///
/// A buffer is used by one stream at a time: a call on another stream waits for the work that the
/// earlier stream has been given. Ranks therefore cannot share a buffer.
pub struct Buffer<T> {
    resource: Arc<Resource>,
    address: Address,
    len: usize,
    element: PhantomData<T>,
}

/// A range of a [`Buffer`].
#[derive(Clone, Copy)]
pub struct Slice<'a, T> {
    pub(crate) resource: &'a Arc<Resource>,
    pub(crate) address: Address,
    len: usize,
    element: PhantomData<T>,
}

impl Device {
    /// A buffer of `len` zeros.
    pub fn zeros<T: Element>(&self, len: usize) -> Result<Buffer<T>> {
        // SAFETY: the range is the new buffer's.
        Buffer::new(self, len, |address, bytes| unsafe {
            self.hal().allocator().zero(address, bytes)
        })
    }

    /// A buffer that holds a copy of `data`.
    pub fn upload<T: Element>(&self, data: &[T]) -> Result<Buffer<T>> {
        // SAFETY: the range is the new buffer's.
        Buffer::new(self, data.len(), |address, _| unsafe {
            self.hal().allocator().write(address, bytemuck::cast_slice(data))
        })
    }
}

impl<T: Element> Buffer<T> {
    pub(crate) fn new(
        device: &Device,
        len: usize,
        fill: impl FnOnce(Address, u64) -> Result<()>,
    ) -> Result<Self> {
        let bytes = (len as u64).saturating_mul(T::TYPE.bytes());
        if bytes > MAX_BYTES {
            return Err(Error::OutOfMemory { requested: bytes });
        }
        let allocation: Allocation =
            device.context.memory.allocate(Owner::User, "buffer", bytes)?;
        let address = allocation.address();
        fill(address, bytes)?;
        Ok(Self {
            resource: Resource::new(device, Held::Memory { _allocation: allocation }),
            address,
            len,
            element: PhantomData,
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device address of the first element, for the program's own kernels.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Some of the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Slice<'_, T>> {
        Slice::from(self).slice(range)
    }

    /// See [`Slice::write`].
    pub fn write(&self, data: &[T]) -> Result<()> {
        Slice::from(self).write(data)
    }

    /// See [`Slice::to_vec`].
    pub fn to_vec(&self) -> Result<Vec<T>> {
        Slice::from(self).to_vec()
    }
}

impl<'a, T> From<&'a Buffer<T>> for Slice<'a, T> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self {
            resource: &buffer.resource,
            address: buffer.address,
            len: buffer.len,
            element: PhantomData,
        }
    }
}

impl<T: Element> Slice<'_, T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Some of the elements.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        require!(
            start <= end && end <= self.len,
            "{start}..{end} is not within {} elements",
            self.len
        );
        Ok(Self {
            address: self.address + start as u64 * T::TYPE.bytes(),
            len: end - start,
            ..*self
        })
    }

    /// Waits for the buffer's stream, then replaces the elements.
    pub fn write(&self, data: &[T]) -> Result<()> {
        require!(
            data.len() == self.len,
            "{} elements do not fill a buffer of {}",
            data.len(),
            self.len
        );
        // SAFETY: the slice is within a live buffer that no stream is using.
        self.resource.when_idle(|device| unsafe {
            device.allocator().write(self.address, bytemuck::cast_slice(data))
        })
    }

    /// Waits for the buffer's stream, then copies the elements. Fails if a call on that stream has.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut data = vec![T::zeroed(); self.len];
        // SAFETY: the slice is within a live buffer that no stream is using.
        self.resource.when_idle(|device| unsafe {
            device.allocator().read(self.address, bytemuck::cast_slice_mut(&mut data))
        })?;
        Ok(data)
    }
}
