//! Named entries of data files, each of which may be `like` another and state only what differs.

use std::collections::BTreeMap;

use ringwright_types::names::same_name;
use ringwright_types::{names, units};
use serde::{Deserialize, Deserializer};

use crate::interconnect::Interconnect;

/// Defines fields that are written as text, such as `80GiB`.
macro_rules! spelled {
    ($($type:ident($inner:ty) = $read:expr;)+) => {$(
        #[derive(Clone)]
        pub struct $type(pub $inner);

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let read: fn(&str) -> Result<$inner, String> = $read;
                read(&String::deserialize(from)?).map(Self).map_err(serde::de::Error::custom)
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
    Count(u32) = |text| bounded(text, 0, 4096);
    Tera(f64) = |text: &str| bounded(text.to_lowercase().trim_end_matches("tflops"), 0.001, 1e6).map(|tera| tera * 1e12);
    Factor(f64) = |text| bounded(text, 0.0, 1000.0);
    Ratio(f64) = |text| bounded(text, 0.001, 1000.0);
    Positive(u32) = |text| bounded(text, 1, 4096);
    Share(f64) = |text| bounded(text, 0.001, 1.0);
    Switch(bool) = |text| names::choose("truth value", text, &[("true", true), ("false", false)]);
}

/// Defines an entry, and the form of it in which every field may come from the entry it is `like`.
macro_rules! entry {
    ($(#[$doc:meta])* $name:ident from $written:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty as $spelled:ty $(= $default:expr)?,)+
    }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            pub name: String,
            $($(#[$field_doc])* pub $field: $type,)+
        }

        #[derive(Clone, serde::Deserialize)]
        #[serde(deny_unknown_fields)]
        struct $written {
            like: Option<String>,
            $($field: Option<$spelled>,)+
        }

        impl $crate::entries::Written for $written {
            type Entry = $name;

            fn like(&self) -> Option<&str> {
                self.like.as_deref()
            }

            fn complete(self, name: &str, base: Option<&$name>) -> Result<$name, String> {
                Ok($name {
                    name: name.to_owned(),
                    $($field: self.$field.map(|field| field.0).or(base.map(|base| Clone::clone(&base.$field)))
                        $(.or(Some($default)))?
                        .ok_or_else(|| format!("`{name}` needs `{}`, or `like`", stringify!($field)))?,)+
                })
            }
        }
    };
}
pub(crate) use entry;

pub trait Written {
    type Entry;
    fn like(&self) -> Option<&str>;
    fn complete(self, name: &str, base: Option<&Self::Entry>) -> Result<Self::Entry, String>;
}

pub fn find<'a, T>(
    what: &str,
    name: &str,
    entries: &'a BTreeMap<String, T>,
) -> Result<&'a T, String> {
    let found = entries.iter().find(|(key, _)| same_name(key, name.trim()));
    found
        .map(|(_, entry)| entry)
        .ok_or_else(|| names::unknown(what, name, entries.keys().map(String::as_str)))
}

pub fn add<W: Written>(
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

pub fn parse<T: serde::de::DeserializeOwned>(yaml: &str) -> Result<T, String> {
    serde_saphyr::from_str(yaml).map_err(|error| error.without_snippet().to_string())
}
