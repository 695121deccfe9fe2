//! Loading and launching the kernels.

use std::ffi::{CStr, c_void};
use std::ptr;

use cudarc::driver::sys;
use ringwright_engine::protocol::DevComm;
use ringwright_types::Result;

use super::cuda;
use super::driver::{Driver, Shared, call, fetch};
use super::facts::DeviceFacts;

#[derive(Clone, Copy)]
pub struct Kernel {
    driver: Driver,
    function: Shared<sys::CUfunc_st>,
    /// Whether it may start before the stream's previous kernel has ended, and waits for that itself.
    starts_early: bool,
}

pub struct Kernels {
    pub module: Shared<sys::CUmod_st>,
    pub plans: Kernel,
    pub ll: Kernel,
    pub wide_ll: Kernel,
    pub ll_with_network: Kernel,
    pub ll_group: Kernel,
    pub await_sender: Kernel,
    pub await_signals: Kernel,
    pub post_signal: Kernel,
    pub work_items: Kernel,
    pub post_launch_id: Kernel,
    pub delay: Kernel,
    pub add_time: Kernel,
    pub verify: Kernel,
}

/// Loads the first of the images that the driver accepts.
pub fn load_module(driver: Driver, images: &[&'static [u8]]) -> Result<sys::CUmodule> {
    let load = |image: &[u8]| fetch!(driver, cuModuleLoadData(image.as_ptr().cast()));
    images[1..].iter().fold(load(images[0]), |loaded, next| loaded.or_else(|_| load(next)))
}

impl Kernels {
    /// Loads every kernel now: a lazy load could block behind a kernel that waits for its caller.
    pub fn load(driver: Driver, facts: &DeviceFacts) -> Result<Self> {
        let module = load_module(driver, &facts.images)?;
        let kernel = |name: &CStr| Kernel::find(driver, module, name);
        let starts_early = facts.has_dependent_launch;
        let early = |name: &CStr| kernel(name).map(|found| Kernel { starts_early, ..found });
        Ok(Self {
            module: Shared(module),
            plans: early(c"run_plans")?,
            ll: early(c"run_ll")?,
            wide_ll: early(c"run_wide_ll")?,
            ll_with_network: early(c"run_ll_with_network")?,
            ll_group: early(c"run_ll_group")?,
            await_sender: kernel(c"await_sender")?,
            await_signals: kernel(c"await_signals")?,
            post_signal: kernel(c"post_signal")?,
            work_items: kernel(c"run_work_items")?,
            post_launch_id: kernel(c"post_launch_id")?,
            delay: kernel(c"delay")?,
            add_time: kernel(c"add_time")?,
            verify: kernel(c"verify")?,
        })
    }
}

impl Kernel {
    pub fn find(driver: Driver, module: sys::CUmodule, name: &CStr) -> Result<Self> {
        let function = Shared(fetch!(driver, cuModuleGetFunction(module, name.as_ptr()))?);
        Ok(Self { driver, function, starts_early: false })
    }

    /// The same kernel, launched as the communicator allows.
    pub fn for_comm(self, comm: &DevComm) -> Self {
        Self { starts_early: self.starts_early && comm.comm_topology.options.early_launch, ..self }
    }

    pub fn blocks_per_multiprocessor(self, threads: u32) -> Result<u32> {
        let Self { driver, function: Shared(function), .. } = self;
        let threads = threads as i32;
        let blocks =
            fetch!(driver, cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, 0))?;
        Ok(blocks as u32)
    }

    /// Its parameters are the values behind `arguments`.
    pub fn launch<T, const N: usize>(
        self,
        (blocks, columns, rows): (u32, u32, u32),
        stream: sys::CUstream,
        arguments: [&T; N],
    ) -> Result<()> {
        let mut pointers =
            arguments.map(|argument| ptr::from_ref(argument).cast_mut().cast::<c_void>());
        let parameters = pointers.as_mut_ptr();
        let extra = ptr::null_mut();
        let function = self.function.0;
        if !self.starts_early {
            return call!(
                self.driver,
                cuLaunchKernel(
                    function, blocks, 1, 1, columns, rows, 1, 0, stream, parameters, extra
                )
            );
        }
        let mut attribute = dependent_launch();
        let config = sys::CUlaunchConfig {
            gridDimX: blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: columns,
            blockDimY: rows,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: stream,
            attrs: &raw mut attribute,
            numAttrs: 1,
        };
        cuda::call!(cuLaunchKernelEx(&raw const config, function, parameters, extra))
    }
}

fn dependent_launch() -> sys::CUlaunchAttribute {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; _] };
    value.programmaticStreamSerializationAllowed = 1;
    let id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    sys::CUlaunchAttribute { id, pad: [0; _], value }
}
