//! Where a process listens, and which of the machine's interfaces it listens on.

use std::net::{IpAddr, SocketAddr, TcpListener};

use ringwright_os::machine;
use ringwright_types::{Error, Result};
use serde::{Deserialize, Serialize};

/// The size of a unique id, which is NCCL's.
pub const ID_BYTES: usize = 128;
/// With the secret, they fill a unique id.
const MAX_ADDRESSES: usize = 3;
const VARIABLES: [&str; 2] = ["RINGWRIGHT_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"];
/// Bridges and tunnels, which other machines seldom reach.
const UNLIKELY: [&str; 9] =
    ["docker", "br-", "virbr", "veth", "cni", "flannel", "tun", "tap", "wg"];

/// A caller proves itself with the first half, and the listener with the second.
pub type Secret = [u8; 32];

/// A random number, since containers repeat the kernel's process ids.
pub type ProcessId = u64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub process: ProcessId,
    pub secret: Secret,
    /// The likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// NCCL's form: prefixes with commas; `^` first excludes them, and `=` makes them whole names.
pub fn is_chosen(choice: &str, name: &str) -> bool {
    let listed = choice.strip_prefix('^').unwrap_or(choice);
    let matches = match listed.strip_prefix('=') {
        Some(names) => names.split(',').any(|each| each.trim() == name),
        None => listed.split(',').any(|prefix| name.starts_with(prefix.trim())),
    };
    matches != choice.starts_with('^')
}

fn likeliest(mut interfaces: Vec<(String, IpAddr)>, choice: Option<&str>) -> Vec<IpAddr> {
    let is_link_local = |ip: &IpAddr| matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    interfaces.retain(|(name, ip)| {
        choice.is_none_or(|choice| is_chosen(choice, name)) && !is_link_local(ip)
    });
    let is_unlikely = |name: &str| UNLIKELY.iter().any(|prefix| name.starts_with(prefix));
    interfaces.sort_by_key(|(name, ip)| (ip.is_loopback(), is_unlikely(name), ip.is_ipv6()));
    interfaces.into_iter().map(|(_, ip)| ip).collect()
}

impl Endpoint {
    pub fn listen() -> Result<(Self, Vec<TcpListener>)> {
        let unavailable =
            |cause: String| Error::Unavailable(format!("cannot listen for other ranks: {cause}"));
        let choice = VARIABLES.iter().find_map(|name| {
            Some((name, std::env::var(name).ok().filter(|value| !value.is_empty())?))
        });
        let found = if_addrs::get_if_addrs().map_err(|error| unavailable(error.to_string()))?;
        let interfaces = found.iter().map(|each| (each.name.clone(), each.ip())).collect();
        let ips = likeliest(interfaces, choice.as_ref().map(|choice| &*choice.1));
        let listeners: Vec<_> =
            ips.into_iter().flat_map(|ip| TcpListener::bind((ip, 0))).take(MAX_ADDRESSES).collect();
        if listeners.is_empty() {
            let names: std::collections::BTreeSet<_> =
                found.iter().map(|each| &each.name).collect();
            let chosen = choice
                .map(|(name, value)| format!(" that {name}={value:?} allows"))
                .unwrap_or_default();
            return Err(unavailable(format!(
                "no interface{chosen} has a usable address; there are {names:?}"
            )));
        }
        let addresses = listeners.iter().flat_map(TcpListener::local_addr).collect();
        Ok((
            Self { process: machine::unique_process_id(), secret: machine::random()?, addresses },
            listeners,
        ))
    }

    /// The name of the likeliest interface.
    pub fn interface(&self) -> Option<String> {
        let all = if_addrs::get_if_addrs().ok()?;
        let ip = self.addresses.first()?.ip();
        all.into_iter().find(|each| each.ip() == ip).map(|each| each.name)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_allocvec(self).unwrap_or_default()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let endpoint = postcard::from_bytes(bytes)
            .ok()
            .filter(|each: &Self| (1..=MAX_ADDRESSES).contains(&each.addresses.len()));
        endpoint.ok_or_else(|| Error::Invalid("the unique id is damaged".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn real_interfaces_come_first_unless_others_are_chosen() {
        let all = [
            ("lo", "127.0.0.1"),
            ("docker0", "172.17.0.1"),
            ("bond0", "fe80::1"),
            ("bond0", "10.0.0.1"),
            ("bond01", "10.1.0.1"),
        ];
        let chosen = |choice| {
            let interfaces =
                all.iter().map(|(name, ip)| (name.to_string(), ip.parse().unwrap())).collect();
            likeliest(interfaces, choice).iter().map(IpAddr::to_string).collect::<Vec<_>>()
        };
        assert_eq!(chosen(None), ["10.0.0.1", "10.1.0.1", "172.17.0.1", "127.0.0.1"]);
        assert_eq!(chosen(Some("bond0")), ["10.0.0.1", "10.1.0.1"]);
        assert_eq!(chosen(Some("=bond0,lo")), ["10.0.0.1", "127.0.0.1"]);
        assert_eq!(chosen(Some("^bond,lo")), ["172.17.0.1"]);
    }
}
