//! A YAML document as a tree whose nodes know where they were written.

use std::fmt;
use std::sync::Arc;

use ringwright_text::{BadInput, Source, printable};
use ringwright_types::names::same_name;
use ringwright_types::{names, units};
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use crate::keys;

const MAX_ALIASED_NODES: usize = 250_000;

pub type Read<T> = Result<T, BadInput>;

#[derive(Clone, Debug)]
pub struct Node {
    /// A file's name, or the flag that gave the value.
    origin: Arc<str>,
    /// 0 for a flag.
    pub line: u32,
    pub value: Value,
}

#[derive(Clone, Debug)]
pub enum Value {
    Nothing,
    Text(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

enum Parsed {
    Nothing,
    Text(String),
    List(Vec<Spanned<Parsed>>),
    Map(Vec<(Spanned<Parsed>, Spanned<Parsed>)>),
}

struct AnyValue;

macro_rules! as_text {
    ($($visit:ident: $type:ty),+) => {$(
        fn $visit<E>(self, value: $type) -> Result<Parsed, E> {
            Ok(Parsed::Text(value.to_string()))
        }
    )+};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a value")
    }

    as_text!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Nothing)
    }

    fn visit_none<E>(self) -> Result<Parsed, E> {
        Ok(Parsed::Nothing)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Parsed, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Parsed::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Parsed, A::Error> {
        std::iter::from_fn(|| entries.next_entry().transpose())
            .collect::<Result<_, _>>()
            .map(Parsed::Map)
    }
}

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(AnyValue)
    }
}

impl Node {
    pub fn parse(source: &Source) -> Read<Self> {
        Self::parse_text(&source.text, source.name.as_str().into(), true)
    }

    /// YAML would take it too, but for its tabs.
    pub fn parse_json(source: &Source) -> Read<Self> {
        Self::parse_text(&source.text.replace('\t', " "), source.name.as_str().into(), true)
    }

    fn parse_text(text: &str, origin: Arc<str>, has_lines: bool) -> Read<Self> {
        // A text has fewer nodes than bytes, so only aliases can exceed this.
        let most_nodes = text.len() + MAX_ALIASED_NODES;
        let options = serde_saphyr::options! {
            strict_booleans: true,
            with_snippet: false,
            budget: serde_saphyr::budget! { max_nodes: most_nodes, max_events: 4 * most_nodes },
        };
        match serde_saphyr::from_str_with_options(text, options) {
            Ok(parsed) => Ok(Self::from_parsed(parsed, &origin, has_lines)),
            Err(error) => {
                let line = error.location().filter(|_| has_lines).map_or(0, |at| at.line() as u32);
                Err(Self { origin, line, value: Value::Nothing }.error(error))
            }
        }
    }

    fn from_parsed(parsed: Spanned<Parsed>, origin: &Arc<str>, has_lines: bool) -> Self {
        let convert = |parsed| Self::from_parsed(parsed, origin, has_lines);
        let value = match parsed.value {
            Parsed::Nothing => Value::Nothing,
            Parsed::Text(text) => Value::Text(text),
            Parsed::List(items) => Value::List(items.into_iter().map(convert).collect()),
            Parsed::Map(entries) => Value::Map(
                entries.into_iter().map(|(key, value)| (convert(key), convert(value))).collect(),
            ),
        };
        Self {
            origin: origin.clone(),
            line: if has_lines { parsed.referenced.line() as u32 } else { 0 },
            value,
        }
    }

    /// Applies `a.b.0.c=value`. Missing maps are made on the way.
    pub fn set(&mut self, assignment: &str) -> Read<()> {
        let origin: Arc<str> = format!("--set {}", printable(assignment)).into();
        let given = |value| Self { origin: origin.clone(), line: 0, value };
        let fail = |cause: &str| given(Value::Nothing).error(cause);
        let (path, text) = assignment.split_once('=').ok_or_else(|| fail("expected KEY=VALUE"))?;
        let mut node = self;
        for key in path.trim().split('.').take(64) {
            if matches!(node.value, Value::Nothing) {
                node.value = Value::Map(Vec::new());
            }
            node = match &mut node.value {
                Value::Map(entries) => {
                    let found = entries.iter().position(|(known, _)| known.is(key));
                    let index = found.unwrap_or(entries.len());
                    if found.is_none() {
                        entries.push((given(Value::Text(key.into())), given(Value::Nothing)));
                    }
                    &mut entries[index].1
                }
                Value::List(items) => {
                    let wrong = fail(&format!(
                        "`{key}` is not a position in a list of {}, counted from 0",
                        items.len()
                    ));
                    key.parse().ok().and_then(|index: usize| items.get_mut(index)).ok_or(wrong)?
                }
                _ => return Err(fail(&format!("a plain value has no key `{key}`"))),
            };
        }
        *node = Self::parse_text(text, origin.clone(), false)?;
        Ok(())
    }

    /// Adds the keys of `base` that this map lacks, at every depth.
    pub fn inherit(&mut self, base: &Self) {
        let (Value::Map(entries), Value::Map(inherited)) = (&mut self.value, &base.value) else {
            return;
        };
        for (key, value) in inherited {
            match entries.iter_mut().find(|(own, _)| key.text().is_ok_and(|key| own.is(key))) {
                Some((_, own)) => own.inherit(value),
                None => entries.push((key.clone(), value.clone())),
            }
        }
    }

    /// Nothing, at this node's place.
    pub fn emptied(&self) -> Self {
        Self { origin: self.origin.clone(), line: self.line, value: Value::Nothing }
    }

    /// This value as if it started at its key, unless a flag gave it.
    pub fn on_line_of(self, key: &Self) -> Self {
        if self.line == 0 { self } else { Self { line: key.line, ..self } }
    }

    pub fn is(&self, name: &str) -> bool {
        matches!(&self.value, Value::Text(text) if same_name(text, name))
    }

    pub fn error(&self, cause: impl fmt::Display) -> BadInput {
        let line = if self.line == 0 { String::new() } else { format!(":{}", self.line) };
        BadInput(format!("{}{line}: {}", self.origin, printable(&cause.to_string())))
    }

    fn expected(&self, what: &str) -> BadInput {
        let found = match &self.value {
            Value::Nothing => "nothing".into(),
            Value::Text(text) => format!("`{}`", text.chars().take(60).collect::<String>()),
            Value::List(_) => "a list".into(),
            Value::Map(_) => "keys and values".into(),
        };
        self.error(format!("expected {what}, found {found}"))
    }

    pub fn text(&self) -> Read<&str> {
        match &self.value {
            Value::Text(text) => Ok(text.trim()),
            _ => Err(self.expected("a single value")),
        }
    }

    /// The text, through a parser whose errors lack a place.
    pub fn with<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Read<T> {
        parse(self.text()?).map_err(|cause| self.error(cause))
    }

    pub fn word<T: std::str::FromStr<Err = String>>(&self) -> Read<T> {
        self.with(str::parse)
    }

    pub fn size(&self) -> Read<u64> {
        self.with(units::parse_size)
    }

    pub fn truth(&self) -> Read<bool> {
        let words = [
            ("true", true),
            ("false", false),
            ("yes", true),
            ("no", false),
            ("on", true),
            ("off", false),
        ];
        self.with(|text| names::choose("truth value", text, &words))
    }

    pub fn number<T: std::str::FromStr + PartialOrd + fmt::Display>(
        &self,
        least: T,
        most: T,
    ) -> Read<T> {
        let number = self
            .text()?
            .replace('_', "")
            .parse()
            .ok()
            .filter(|number| (&least..=&most).contains(&number));
        number.ok_or_else(|| self.expected(&format!("a number from {least} to {most}")))
    }

    /// A name that the user chose.
    pub fn name(&self) -> Read<Arc<str>> {
        let text = self.text()?;
        if text.is_empty() || text.chars().count() > 100 || text.contains(char::is_control) {
            return Err(self.expected("a name of 1 to 100 printable characters"));
        }
        Ok(text.into())
    }

    pub fn list(&self) -> Read<&[Node]> {
        match &self.value {
            Value::Nothing => Ok(&[]),
            Value::List(items) => Ok(items),
            _ => Err(self.expected("a list")),
        }
    }

    pub fn entries(&self) -> Read<&[(Node, Node)]> {
        match &self.value {
            Value::Nothing => Ok(&[]),
            Value::Map(entries) => Ok(entries),
            _ => Err(self.expected("keys and values")),
        }
    }

    /// A map that may hold only the `allowed` keys, each once.
    pub fn fields(&self, allowed: &[&str]) -> Read<Fields<'_>> {
        let entries = self.entries()?;
        for (index, (key, _)) in entries.iter().enumerate() {
            let name = key.text()?;
            if !allowed.iter().any(|valid| same_name(valid, name)) {
                let unknown = || names::unknown("key", name, allowed.iter().copied());
                return Err(key.error(misplaced(name, allowed).unwrap_or_else(unknown)));
            }
            if entries[..index].iter().any(|(earlier, _)| earlier.is(name)) {
                return Err(key.error(format!("`{name}` is given twice")));
            }
        }
        Ok(Fields { map: self, entries })
    }
}

/// On one line, as YAML.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_plain = |text: &str| {
            text.starts_with(char::is_alphanumeric)
                && text.chars().all(|c| c.is_alphanumeric() || "._-/".contains(c))
        };
        match &self.value {
            Value::Nothing => f.write_str("null"),
            Value::Text(text) if is_plain(text) => f.write_str(text),
            Value::Text(text) => serde_json::Value::from(&**text).fmt(f),
            Value::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Value::Map(entries) => {
                let entries: Vec<_> =
                    entries.iter().map(|(key, value)| format!("{key}: {value}")).collect();
                write!(f, "{{ {} }}", entries.join(", "))
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub map: &'a Node,
    entries: &'a [(Node, Node)],
}

impl<'a> Fields<'a> {
    pub fn get(&self, key: &str) -> Option<&'a Node> {
        self.entries.iter().find(|(known, _)| known.is(key)).map(|(_, value)| value)
    }

    pub fn required(&self, key: &str) -> Read<&'a Node> {
        self.get(key).ok_or_else(|| self.map.error(format!("`{key}` is missing")))
    }

    pub fn optional<T>(
        &self,
        key: &str,
        read: impl FnOnce(&'a Node) -> Read<T>,
    ) -> Read<Option<T>> {
        self.get(key).map(read).transpose()
    }
}

/// Says where a key of the cluster belongs, if it stands too high up.
fn misplaced(name: &str, allowed: &[&str]) -> Option<String> {
    let is_above = allowed.contains(&"workload") || allowed.contains(&"network");
    let homes =
        [("cluster", keys::NODE), ("cluster", keys::CLUSTER), ("cluster.network", keys::NETWORK)];
    let has_it = |(_, keys): &(&str, &[&str])| keys.iter().any(|key| same_name(key, name));
    let (home, _) = homes.into_iter().find(has_it).filter(|_| is_above)?;
    Some(format!("unknown key `{name}`; did you mean `{home}.{name}`?"))
}
