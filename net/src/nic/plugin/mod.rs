//! NCCL's net plugins as a network. AWS, Google and NVIDIA's containers ship their fabrics so.

mod abi;
mod connection;

use std::ffi::c_int;
use std::path::Path;
use std::sync::OnceLock;

use abi::{Plugin, Properties};
use ringwright_engine::bootstrap::NetworkRequest;
use ringwright_engine::hal::GpuFamily;
use ringwright_engine::topology::NicClass;
use ringwright_os::libraries;
use ringwright_os::pci::PciDevice;
use ringwright_types::{Error, Result};

use self::connection::PluginNic;
use super::choice::{self, Candidate};
use super::{Nic, Nics, needs_flush, variable};

/// The files that `NCCL_NET_PLUGIN` stands for. It lists paths, or suffixes of the usual name.
fn file_names(stem: &str, listed: Option<&str>) -> Vec<String> {
    let Some(listed) = listed else { return vec![format!("{stem}.so")] };
    let names = listed.split(',').map(str::trim).filter(|name| !name.eq_ignore_ascii_case("none"));
    names.flat_map(|name| [name.into(), format!("{stem}-{name}.so")]).collect()
}

/// Returns `None` if no plugin is named, and the usual one is not there.
fn load(family: Option<GpuFamily>) -> Result<Option<Plugin>> {
    let stem = if family == Some(GpuFamily::Hip) { "librccl-net" } else { "libnccl-net" };
    let listed = variable("NCCL_NET_PLUGIN");
    let mut first_error = None;
    for name in file_names(stem, listed.as_deref()) {
        let plugin = match libraries::open_file(Path::new(&name)) {
            Ok(library) => Plugin::initialise(&library),
            Err(_) if listed.is_none() => continue,
            Err(cause) => Err(Error::Unavailable(format!("cannot load the net plugin: {cause}"))),
        };
        match plugin {
            Ok(plugin) => return Ok(Some(plugin)),
            Err(error) => _ = first_error.get_or_insert(error),
        }
    }
    // Containers ship a plugin that fails to start on a machine without its hardware.
    first_error.filter(|_| listed.is_some()).map_or(Ok(None), Err)
}

/// The plugin's devices that need no code of its own in the kernels, by their numbers.
fn devices(plugin: &Plugin) -> Result<Vec<(c_int, Properties)>> {
    let mut count = 0;
    // SAFETY: the plugin writes one number.
    plugin.check("counting NICs", unsafe { (plugin.table.devices)(&raw mut count) })?;
    let mut devices = Vec::new();
    for number in 0..count {
        // SAFETY: all zeros is a valid `Properties`, which the plugin fills in.
        let (status, properties) = unsafe {
            let mut properties: Properties = std::mem::zeroed();
            ((plugin.table.get_properties)(number, &raw mut properties), properties)
        };
        plugin.check("describing a NIC", status)?;
        if properties.offload == 0 {
            devices.push((number, properties));
        }
    }
    Ok(devices)
}

pub fn open(request: &NetworkRequest) -> Result<Option<Nics>> {
    static PLUGIN: OnceLock<Result<Option<Plugin>>> = OnceLock::new();
    let rdma = request.device.rdma();
    let loaded = PLUGIN.get_or_init(|| load(rdma.map(|rdma| rdma.identity().0)));
    let is_wanted = |plugin: &&Plugin| {
        variable("NCCL_NET").is_none_or(|wanted| wanted.eq_ignore_ascii_case(&plugin.name))
    };
    let plugin = match loaded.as_ref().map_err(Error::clone)?.as_ref().filter(is_wanted) {
        Some(plugin) => plugin,
        None if request.is_asked_for => {
            return Err(Error::Unavailable("NCCL_NET_PLUGIN names no net plugin".into()));
        }
        None => return Ok(None),
    };
    let devices = devices(plugin)?;
    if devices.is_empty() {
        let cause = format!("the net plugin {} has no NIC that the host can drive", plugin.name);
        let is_named = request.is_asked_for || variable("NCCL_NET_PLUGIN").is_some();
        return if is_named { Err(Error::Unavailable(cause)) } else { Ok(None) };
    }
    let candidate = |(_, properties): &(c_int, Properties)| Candidate {
        // SAFETY: the path is null or a string of the plugin's.
        location: PciDevice::at(Path::new(&unsafe { abi::text(properties.pci_path) })),
        rate: f64::from(properties.megabits.max(1000)) * 1e6 / 8.0,
    };
    let candidates: Vec<_> = devices.iter().map(candidate).collect();
    let chosen = choice::choose(&candidates, request);
    let nic = |&index: &usize| -> Box<dyn Nic> {
        let (number, properties) = &devices[index];
        Box::new(PluginNic {
            plugin,
            number: *number,
            takes_dmabuf: properties.memory_kinds & abi::DMABUF != 0,
            needs_flush: properties.forces_flush != 0 || needs_flush(request.device),
        })
    };
    let takes_gpu_memory =
        |&index: &usize| devices[index].1.memory_kinds & (abi::GPU_MEMORY | abi::DMABUF) != 0;
    let location = candidates[chosen[0]].location.clone();
    Ok(Some(Nics {
        nics: chosen.iter().map(nic).collect(),
        id: choice::id_of(&chosen),
        class: if location.as_ref().is_some_and(choice::is_efa) {
            NicClass::Efa
        } else {
            NicClass::Rdma
        },
        rate: chosen.iter().map(|&index| candidates[index].rate).sum(),
        has_gpudirect: rdma.is_some() && chosen.iter().all(takes_gpu_memory),
        location,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_lists_paths_or_suffixes() {
        assert_eq!(file_names("libnccl-net", None), ["libnccl-net.so"]);
        assert_eq!(file_names("libnccl-net", Some("ofi")), ["ofi", "libnccl-net-ofi.so"]);
        assert!(file_names("libnccl-net", Some("none")).is_empty());
    }
}
