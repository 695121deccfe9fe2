//! GPUs and networks, as data files describe them.

use std::collections::BTreeMap;
use std::sync::OnceLock;

use ringwright_engine::named_enum;
use ringwright_engine::units::{self, same_name};
use serde::{Deserialize, Deserializer};

named_enum! {
    /// How the GPUs of a node are joined.
    Interconnect, "interconnect" {
        NvSwitch = "nvswitch",
        NvlinkMesh = "nvlink-mesh",
        CubeMesh = "cube-mesh",
        Xgmi = "xgmi",
        XeLink = "xelink",
        PcieSwitch = "pcie-switch",
        Pcie = "pcie",
    }
}

/// A field that is written as text, such as `80GiB`.
trait Spelled: Sized {
    fn read(text: &str) -> Result<Self, String>;
}

macro_rules! spelled {
    ($($type:ident($inner:ty) = $read:expr;)+) => {$(
        #[derive(Clone)]
        struct $type($inner);

        impl Spelled for $type {
            fn read(text: &str) -> Result<Self, String> {
                $read(text).map(Self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                Self::read(&String::deserialize(from)?).map_err(serde::de::Error::custom)
            }
        }
    )+};
}

fn bounded<T: std::str::FromStr + PartialOrd + std::fmt::Display>(
    text: &str,
    least: T,
    most: T,
) -> Result<T, String> {
    let value = text.trim().parse().ok().filter(|value| (&least..=&most).contains(&value));
    value.ok_or_else(|| format!("`{}` is not a number from {least} to {most}", text.escape_debug()))
}

spelled! {
    Size(u64) = units::parse_size;
    Rate(f64) = units::parse_rate;
    Seconds(f64) = |text| units::parse_time(text).map(|time| time.as_secs_f64());
    Joined(Interconnect) = str::parse;
    Text(String) = |text: &str| Ok(text.to_owned());
    Count(u32) = |text| bounded(text, 1, 4096);
    Share(f64) = |text| bounded(text, 0.001, 1.0);
    Switch(bool) = |text| units::choose("truth value", text, &[("true", true), ("false", false)]);
}

/// Defines an entry, and the form of it in which every field may come from the entry it is `like`.
macro_rules! entry {
    ($(#[$doc:meta])* $name:ident from $written:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty as $spelled:ty,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            pub name: String,
            $($(#[$field_doc])* pub $field: $type,)+
        }

        #[derive(Clone, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $written {
            like: Option<String>,
            $($field: Option<$spelled>,)+
        }

        impl Written for $written {
            type Entry = $name;

            fn like(&self) -> Option<&str> {
                self.like.as_deref()
            }

            fn complete(self, name: &str, base: Option<&$name>) -> Result<$name, String> {
                Ok($name {
                    name: name.to_owned(),
                    $($field: self.$field.map(|field| field.0).or(base.map(|base| Clone::clone(&base.$field)))
                        .ok_or_else(|| format!("`{name}` needs `{}`, or `like`", stringify!($field)))?,)+
                })
            }
        }
    };
}

trait Written {
    type Entry;
    fn like(&self) -> Option<&str>;
    fn complete(self, name: &str, base: Option<&Self::Entry>) -> Result<Self::Entry, String>;
}

entry! {
    /// Rates are what a collective achieves, in bytes a second; latencies are in seconds.
    Gpu from WrittenGpu {
        source: String as Text,
        architecture: String as Text,
        memory: u64 as Size,
        /// What the driver keeps of the memory for each process.
        context: u64 as Size,
        /// Bytes read plus bytes written.
        memory_rate: f64 as Rate,
        multiprocessors: u32 as Count,
        /// Bytes that one channel reads plus writes.
        channel_rate: f64 as Rate,
        interconnect: Interconnect as Joined,
        /// All of its links to other GPUs together, in one direction.
        link_rate: f64 as Rate,
        link_latency: f64 as Seconds,
        pcie_rate: f64 as Rate,
    }
}

entry! {
    NetworkKind from WrittenNetwork {
        source: String as Text,
        /// One way, from NIC to NIC.
        latency: f64 as Seconds,
        /// The share of the line rate that carries data.
        efficiency: f64 as Share,
        /// The line rate of a NIC, unless the cluster states one.
        speed: f64 as Rate,
        gpudirect: bool as Switch,
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    gpus: BTreeMap<String, WrittenGpu>,
    #[serde(default)]
    networks: BTreeMap<String, WrittenNetwork>,
}

#[derive(Clone, Debug, Default)]
pub struct Catalogue {
    pub gpus: BTreeMap<String, Gpu>,
    pub networks: BTreeMap<String, NetworkKind>,
}

fn find<'a, T>(what: &str, name: &str, entries: &'a BTreeMap<String, T>) -> Result<&'a T, String> {
    let found = entries.iter().find(|(key, _)| same_name(key, name.trim()));
    found
        .map(|(_, entry)| entry)
        .ok_or_else(|| units::unknown(what, name, entries.keys().map(String::as_str)))
}

fn add<W: Written>(
    what: &str,
    mut written: BTreeMap<String, W>,
    entries: &mut BTreeMap<String, W::Entry>,
) -> Result<(), String> {
    while !written.is_empty() {
        let waits = |name: &String, entry: &W| {
            entry.like().is_some_and(|base| base != name && written.contains_key(base))
        };
        let ready =
            written.iter().find(|(name, entry)| !waits(name, entry)).map(|(name, _)| name.clone());
        let circular = || format!("the `like` fields of some {what} entries form a circle");
        let (name, entry) =
            ready.and_then(|name| written.remove_entry(&name)).ok_or_else(circular)?;
        let base = entry.like().map(|base| find(what, base, entries)).transpose()?;
        let entry = entry.complete(&name, base)?;
        entries.insert(name, entry);
    }
    Ok(())
}

impl Catalogue {
    pub fn built_in() -> &'static Self {
        static BUILT_IN: OnceLock<Catalogue> = OnceLock::new();
        BUILT_IN.get_or_init(|| {
            Self::default()
                .extended(include_str!("../data/hardware.yaml"))
                .expect("the built-in catalogue is valid")
        })
    }

    /// This catalogue with a file's entries added, or put in place of those of the same name.
    pub fn extended(&self, yaml: &str) -> Result<Self, String> {
        let file: File =
            serde_saphyr::from_str(yaml).map_err(|error| error.without_snippet().to_string())?;
        let mut catalogue = self.clone();
        add("GPU", file.gpus, &mut catalogue.gpus)?;
        add("network", file.networks, &mut catalogue.networks)?;
        Ok(catalogue)
    }

    pub fn gpu(&self, name: &str) -> Result<&Gpu, String> {
        find("GPU", name, &self.gpus)
    }

    pub fn network(&self, name: &str) -> Result<&NetworkKind, String> {
        find("network", name, &self.networks)
    }
}
