//! The parts of libfabric's headers that are used. Each structure stops at its last used field,
//! unless it is one that libfabric reads or fills whole.

use std::ffi::{c_char, c_int, c_void};

use crate::declarations::{constants, structures};

pub const VERSION: u32 = 1 << 16 | 9;

constants! {
    FI_MSG: u64 = 1 << 1;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_COMPLETION: u64 = 1 << 24;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_CONTEXT2: u64 = 1 << 52;
    FI_CONTEXT: u64 = 1 << 59;
    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_EP_RDM: c_int = 3;
    FI_THREAD_DOMAIN: c_int = 3;
    FI_CQ_FORMAT_MSG: c_int = 2;
    FI_ENABLE: c_int = 6;
    FI_EAGAIN: isize = 11;
    FI_EAVAIL: isize = 259;
}

type Unused = *const c_void;
pub type Context = *mut c_void;
type Open<Attributes, Made> =
    unsafe extern "C" fn(*mut c_void, *mut Attributes, *mut *mut Made, Context) -> c_int;

structures! {
    Info = "fi_info" {
        next: *mut Info, caps: u64, mode: u64, addr_format: u32, src_addrlen: usize, dest_addrlen: usize,
        src_addr: Unused, dest_addr: Unused, handle: Unused, tx_attr: Unused, rx_attr: Unused,
        ep_attr: *mut EndpointAttributes, domain_attr: *mut DomainAttributes, fabric_attr: *mut FabricAttributes,
    }
    EndpointAttributes = "fi_ep_attr" { r#type: c_int, protocol: u32, protocol_version: u32, max_msg_size: usize }
    DomainAttributes = "fi_domain_attr" {
        domain: Unused, name: *const c_char, threading: c_int, control_progress: c_int, data_progress: c_int,
        resource_mgmt: c_int, av_type: c_int, mr_mode: c_int,
    }
    FabricAttributes = "fi_fabric_attr" { fabric: Unused, name: *const c_char, prov_name: *const c_char }
    Fid = "fid" { fclass: usize, context: Unused, ops: *const FidOperations }
    FidOperations = "fi_ops" {
        size: usize,
        close: unsafe extern "C" fn(*mut Fid) -> c_int,
        bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
    }
    Fabric = "fid_fabric" { fid: Fid, ops: *const FabricOperations }
    FabricOperations = "fi_ops_fabric" { size: usize, domain: Open<Info, Domain> }
    Domain = "fid_domain" { fid: Fid, ops: *const DomainOperations, mr: *const RegionOperations }
    DomainOperations = "fi_ops_domain" {
        size: usize, av_open: Open<VectorAttributes, Vector>, cq_open: Open<QueueAttributes, Queue>, endpoint: Open<Info, Endpoint>,
    }
    RegionOperations = "fi_ops_mr" {
        size: usize,
        reg: unsafe extern "C" fn(*mut Fid, *const c_void, usize, u64, u64, u64, u64, *mut *mut Region, Context) -> c_int,
    }
    Region = "fid_mr" { fid: Fid, mem_desc: *mut c_void }
    VectorAttributes = "fi_av_attr" {
        r#type: c_int, rx_ctx_bits: c_int, count: usize, ep_per_node: usize, name: Unused, map_addr: Unused, flags: u64,
    }
    Vector = "fid_av" { fid: Fid, ops: *const VectorOperations }
    VectorOperations = "fi_ops_av" {
        size: usize, insert: unsafe extern "C" fn(*mut Vector, *const c_void, usize, *mut u64, u64, Context) -> c_int,
    }
    QueueAttributes = "fi_cq_attr" {
        size: usize, flags: u64, format: c_int, wait_obj: c_int, signaling_vector: c_int, wait_cond: c_int, wait_set: Unused,
    }
    Queue = "fid_cq" { fid: Fid, ops: *const QueueOperations }
    QueueOperations = "fi_ops_cq" {
        size: usize,
        read: unsafe extern "C" fn(*mut Queue, *mut Completion, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut Queue, *mut Failure, u64) -> isize,
    }
    Completion = "fi_cq_msg_entry" { op_context: Context, flags: u64, len: usize }
    Failure = "fi_cq_err_entry" {
        op_context: Context, flags: u64, len: usize, buf: Unused, data: u64, tag: u64, olen: usize, err: c_int,
        prov_errno: c_int, err_data: Unused, err_data_size: usize,
    }
    Endpoint = "fid_ep" { fid: Fid, ops: Unused, cm: *const NameOperations, msg: *const MessageOperations }
    NameOperations = "fi_ops_cm" {
        size: usize, setname: Unused, getname: unsafe extern "C" fn(*mut Fid, *mut c_void, *mut usize) -> c_int,
    }
    MessageOperations = "fi_ops_msg" {
        size: usize,
        recv: unsafe extern "C" fn(*mut Endpoint, *mut c_void, usize, *mut c_void, u64, Context) -> isize,
        recvv: Unused, recvmsg: Unused, send: Unused, sendv: Unused,
        sendmsg: unsafe extern "C" fn(*mut Endpoint, *const Message, u64) -> isize,
    }
    Message = "fi_msg" {
        msg_iov: *const libc::iovec, desc: *mut *mut c_void, iov_count: usize, addr: u64, context: Context, data: u64,
    }
}

pub type GetInfo =
    unsafe extern "C" fn(u32, Unused, Unused, u64, *const Info, *mut *mut Info) -> c_int;
pub type DuplicateInfo = unsafe extern "C" fn(*const Info) -> *mut Info;
pub type FreeInfo = unsafe extern "C" fn(*mut Info);
pub type OpenFabric =
    unsafe extern "C" fn(*mut FabricAttributes, *mut *mut Fabric, Context) -> c_int;
pub type Describe = unsafe extern "C" fn(c_int) -> *const c_char;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::declarations::assert_headers_agree;

    #[test]
    #[ignore = "needs libfabric's headers and a C++ compiler"]
    fn the_headers_agree() {
        let includes =
            ["fabric", "fi_cm", "fi_errno"].map(|name| format!("#include <rdma/{name}.h>\n"));
        assert_headers_agree(&includes.concat(), &[constant_claims(), structure_claims()]);
    }
}
