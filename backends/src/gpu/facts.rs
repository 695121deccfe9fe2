//! What opening a GPU needs to know of it. Each vendor's module finds it out.

pub struct DeviceFacts {
    /// The kernels in each form that the driver may load, the best first.
    pub images: Vec<&'static [u8]>,
    /// The multiprocessors that waiting kernels may fill.
    pub multiprocessors: u32,
    /// Whether a kernel can make what it has written to ordinary memory visible to other GPUs.
    pub can_publish: bool,
    /// As `Rdma::needs_flush`.
    pub needs_flush: bool,
    /// Whether a kernel can start before the stream's previous one has ended, in graphs too.
    pub has_dependent_launch: bool,
}
