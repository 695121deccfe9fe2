//! Handles by which another process maps a GPU's memory.

use cudarc::driver::sys;
use ringwright_engine::{Address, Result};

use super::Cuda;
use super::driver::{call, fetch};

pub type IpcHandle = [u8; 64];

impl Cuda {
    /// `address` is the start of a plain allocation.
    pub fn ipc_export(&self, address: Address) -> Result<IpcHandle> {
        let _entered = self.context.enter()?;
        Ok(fetch!(cuIpcGetMemHandle(address))?.reserved.map(|byte| byte as u8))
    }

    pub fn ipc_open(&self, handle: &IpcHandle) -> Result<Address> {
        let _entered = self.context.enter()?;
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        fetch!(cuIpcOpenMemHandle_v2(handle, flags))
    }

    pub fn ipc_close(&self, address: Address) -> Result<()> {
        let _entered = self.context.enter()?;
        call!(cuIpcCloseMemHandle(address))
    }
}
