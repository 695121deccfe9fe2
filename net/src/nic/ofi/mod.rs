//! libfabric as a network, for InfiniBand, RoCE, EFA and Slingshot: finding and choosing its NICs.

mod connection;
mod domain;
mod events;

use std::ffi::{CStr, c_char, c_int};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use ringwright_bindings::libfabric::{self as abi, Functions, fi_info};
use ringwright_engine::bootstrap::NetworkRequest;
use ringwright_engine::topology::NicClass;
use ringwright_os::libraries;
use ringwright_os::pci::PciDevice;
use ringwright_types::{Error, Result};

use self::connection::OfiNic;
use self::domain::{Domain, Library, refused};
use super::choice::{self, Candidate};
use super::{Nic, Nics, needs_flush, variable};
use crate::endpoint::{Endpoint, is_chosen};

const LIBRARY: &str = "libfabric.so.1";
/// Version 1.20 of the interface is the first with dma-bufs.
const NEWEST_VERSION: u32 = (1 << 16) | 20;
/// A transfer is at most a scratch buffer.
const MAX_TRANSFER_BYTES: usize = 2 << 20;
/// Providers that need no special hardware.
const SOFTWARE: [&str; 7] = ["tcp", "net", "udp", "sockets", "shm", "sm2", "lnx"];
const RDMA_CLASSES: [&str; 2] = ["/sys/class/infiniband", "/sys/class/cxi"];
/// For a NIC that states no rate.
const USUAL_RATE: f64 = 25e9;

/// A provider and one of its domains, which is a NIC or an interface.
#[derive(Clone, PartialEq)]
struct Offer {
    provider: String,
    domain: String,
}

impl Offer {
    fn is_software(&self) -> bool {
        self.provider.split(';').any(|part| SOFTWARE.contains(&part))
    }

    /// EFA's domains are named after their NICs, with a suffix.
    fn nic_name(&self) -> &str {
        self.domain.strip_suffix("-rdm").unwrap_or(&self.domain)
    }

    fn folder(&self) -> Option<PathBuf> {
        let folders = RDMA_CLASSES.iter().map(|class| Path::new(class).join(self.nic_name()));
        folders.into_iter().find(|folder| folder.exists())
    }

    fn candidate(&self) -> Candidate {
        let folder = self.folder().unwrap_or_default();
        let stated = std::fs::read_to_string(folder.join("ports/1/rate")).unwrap_or_default();
        let gigabits = stated.split(' ').next().and_then(|number| number.parse::<f64>().ok());
        Candidate {
            location: self.folder().and_then(|folder| PciDevice::at(&folder.join("device"))),
            rate: gigabits.map_or(USUAL_RATE, |gigabits| gigabits * 1e9 / 8.0),
        }
    }
}

/// The positions of the offers to choose from: the NICs of the best hardware provider that
/// `NCCL_IB_HCA` allows, or else a software provider's interface.
fn usable(offers: &[Offer], hca: Option<&str>, interface: Option<&str>) -> Vec<usize> {
    // A port's number may follow each name.
    let without_ports = |hca: &str| {
        let names = hca.split(',').map(|name| name.split(':').next().unwrap_or(name));
        names.collect::<Vec<_>>().join(",")
    };
    let is_allowed = |offer: &Offer| {
        !offer.is_software()
            && hca.is_none_or(|hca| is_chosen(&without_ports(hca), offer.nic_name()))
    };
    let Some(best) = offers.iter().find(|offer| is_allowed(offer)) else {
        let is_own = |offer: &Offer| offer.is_software() && Some(&*offer.domain) == interface;
        return Vec::from_iter(offers.iter().position(is_own));
    };
    let is_usable = |&position: &usize| {
        let offer = &offers[position];
        offer.provider == best.provider && is_allowed(offer) && !offers[..position].contains(offer)
    };
    (0..offers.len()).filter(is_usable).collect()
}

/// # Safety
/// `name` is null or a C string.
unsafe fn text(name: *const c_char) -> String {
    if name.is_null() {
        return String::new();
    }
    // SAFETY: as the caller promises.
    unsafe { CStr::from_ptr(name) }.to_string_lossy().into()
}

fn load() -> Result<&'static Library> {
    static LOADED: OnceLock<Result<Library>> = OnceLock::new();
    let load = || {
        // SAFETY: the symbols have these types, and the library is never unloaded.
        let functions = unsafe { Functions::new(LIBRARY) };
        let functions = functions.map_err(|error| refused(libraries::cause(&error)))?;
        // SAFETY: it only returns a number.
        let version = NEWEST_VERSION.min(unsafe { functions.fi_version() });
        Ok(Library { functions, has_dmabuf: version == NEWEST_VERSION, version })
    };
    LOADED.get_or_init(load).as_ref().map_err(Error::clone)
}

/// What the providers offer, best first. The list is kept for the life of the process.
fn find(library: &Library, with_gpu_memory: bool) -> Result<Vec<(Offer, *mut fi_info)>> {
    let functions = &library.functions;
    // SAFETY: `fi_dupinfo` gives zeroed hints with all their parts, and the list has them too.
    unsafe {
        let hints =
            functions.fi_dupinfo(ptr::null()).as_mut().ok_or_else(|| refused("no memory"))?;
        let mut registration = abi::FI_MR_LOCAL
            | abi::FI_MR_VIRT_ADDR
            | abi::FI_MR_ALLOCATED
            | abi::FI_MR_PROV_KEY
            | abi::FI_MR_ENDPOINT;
        hints.caps = (abi::FI_TAGGED | abi::FI_RMA).into();
        if with_gpu_memory {
            hints.caps |= abi::FI_HMEM;
            registration |= abi::FI_MR_HMEM;
        }
        hints.mode = abi::FI_CONTEXT | abi::FI_CONTEXT2;
        (*hints.ep_attr).type_ = abi::FI_EP_RDM;
        (*hints.ep_attr).max_msg_size = MAX_TRANSFER_BYTES;
        (*hints.domain_attr).threading = abi::FI_THREAD_DOMAIN;
        (*hints.domain_attr).mr_mode = registration as c_int;
        let mut list = ptr::null_mut();
        let status = functions.fi_getinfo(
            library.version,
            ptr::null(),
            ptr::null(),
            0,
            hints,
            &raw mut list,
        );
        functions.fi_freeinfo(hints);
        library.check("finding a provider", status)?;
        let next = |&info: &*mut fi_info| Some((*info).next).filter(|next| !next.is_null());
        let describe = |info: *mut fi_info| {
            let provider = text((*(*info).fabric_attr).prov_name);
            (Offer { provider, domain: text((*(*info).domain_attr).name) }, info)
        };
        Ok(std::iter::successors(Some(list), next).map(describe).collect())
    }
}

pub fn open(request: &NetworkRequest, own: &Endpoint) -> Result<Option<Nics>> {
    let has_devices = |class| Path::new(class).read_dir().is_ok_and(|mut all| all.next().is_some());
    let is_named = request.is_asked_for || variable("FI_PROVIDER").is_some();
    let is_disabled = variable("NCCL_IB_DISABLE").is_some_and(|value| value != "0")
        || variable("NCCL_NET").is_some_and(|net| net.eq_ignore_ascii_case("socket"));
    if !request.is_asked_for && (is_disabled || !(is_named || RDMA_CLASSES.iter().any(has_devices)))
    {
        return Ok(None);
    }
    let library = load()?;
    let hca = variable("NCCL_IB_HCA");
    let interface = own.interface().filter(|_| is_named);
    let usable_of = |found: &[(Offer, *mut fi_info)], interface| {
        let offers: Vec<_> = found.iter().map(|(offer, _)| offer.clone()).collect();
        let positions = usable(&offers, hca.as_deref(), interface);
        positions.into_iter().map(|position| found[position].clone()).collect::<Vec<_>>()
    };
    // A software provider reaches a GPU's memory only by copies, for which it calls the driver.
    let gpu = request.device.rdma().map(|rdma| rdma.identity());
    let with_gpudirect = gpu.and_then(|_| find(library, true).ok()).unwrap_or_default();
    let mut offers = usable_of(&with_gpudirect, None);
    let has_gpudirect = !offers.is_empty();
    if !has_gpudirect {
        offers = usable_of(&find(library, false)?, interface.as_deref());
    }
    if offers.is_empty() {
        let allowed = hca.map(|hca| format!(" that NCCL_IB_HCA={hca:?} allows"));
        return Err(refused(format!("no provider has a NIC here{}", allowed.unwrap_or_default())));
    }
    let candidates: Vec<_> = offers.iter().map(|(offer, _)| offer.candidate()).collect();
    let chosen = choice::choose(&candidates, request);
    let provider = &*offers[0].0.provider;
    let open_domain = |&index: &usize| {
        // Before libfabric 2.5, Slingshot's provider misreads a dma-buf. It exports its own.
        let takes_dmabuf = provider != "cxi";
        // SAFETY: the description is from `fi_getinfo`.
        unsafe {
            Domain::open(library, offers[index].1, gpu.filter(|_| has_gpudirect), takes_dmabuf)
        }
    };
    let domains: Vec<_> = chosen.iter().map(open_domain).collect::<Result<_>>()?;
    // EFA claims GPU memory even where it can only copy it. Slingshot refuses for lack of GDRCopy.
    let only_copies = provider == "efa" && domains.iter().any(|domain| domain.needs_driver);
    let nic = |domain| -> Result<Box<dyn Nic>> {
        Ok(Box::new(OfiNic::new(domain, needs_flush(request.device))?))
    };
    let location = candidates[chosen[0]].location.clone();
    let class = if offers[0].0.is_software() {
        NicClass::Sockets
    } else if location.as_ref().is_some_and(choice::is_efa) {
        NicClass::Efa
    } else {
        NicClass::Rdma
    };
    Ok(Some(Nics {
        nics: domains.into_iter().map(nic).collect::<Result<_>>()?,
        id: choice::id_of(&chosen),
        class,
        rate: chosen.iter().map(|&index| candidates[index].rate).sum(),
        has_gpudirect: has_gpudirect && !only_copies,
        location,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hardware_follows_nccl_ib_hca_and_software_the_interface() {
        let offers = [
            ("tcp;ofi_rxm", "lo"),
            ("verbs;ofi_rxm", "mlx5_0"),
            ("verbs;ofi_rxm", "mlx5_0"),
            ("verbs;ofi_rxm", "mlx5_1"),
            ("verbs;ofi_rxm", "mlx5_10"),
            ("tcp", "eth0"),
        ]
        .map(|(provider, domain)| Offer { provider: provider.into(), domain: domain.into() });
        assert_eq!(usable(&offers, None, Some("eth0")), [1, 3, 4]);
        assert_eq!(usable(&offers, Some("mlx5_1"), None), [3, 4]);
        assert_eq!(usable(&offers, Some("=mlx5_1:1,mlx5_0:1"), None), [1, 3]);
        assert_eq!(usable(&offers, Some("^=mlx5_1"), None), [1, 4]);
        assert_eq!(usable(&offers, Some("none"), Some("eth0")), [5]);
        assert!(usable(&offers, Some("none"), None).is_empty());
    }
}
