//! Each GPU's memory as a stacked bar, and under it a tree of holder, purpose and allocation.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ringwright_telemetry::snapshot::{DeviceState, Holder, MemoryEntry};
use ringwright_telemetry::units::Bytes;

use crate::heat_map::{HeatMap, MANY};
use crate::history::{device_bytes, ledger_of, root_device};
use crate::page::{Key, Page, Request, Settings};
use crate::paint::{Text, alarm, count, fit, quiet};

const ORDERS: [&str; 3] = ["size", "name", "age"];
const CONTEXT: (char, Color) = ('░', Color::Gray);
const USER: (char, Color) = ('█', Color::Blue);
const POOL: (char, Color) = ('▒', Color::Cyan);
const COMMUNICATORS: [(char, Color); 2] = [('▓', Color::Green), ('▚', Color::LightGreen)];
const LEAKED: (char, Color) = ('╳', Color::Red);
const LEVELS: &[(char, Color, &str)] = &[
    ('░', Color::Green, "under 50%"),
    ('▒', Color::Green, "75%"),
    ('▓', Color::Yellow, "95%"),
    ('█', Color::LightRed, "full"),
];

/// The entries of one holder, or of communicators that were made alike.
pub struct HolderGroup<'a> {
    pub entries: Vec<&'a MemoryEntry>,
    pub bytes: u64,
}

/// Oldest first.
pub fn holder_groups(ledger: &[MemoryEntry]) -> Vec<HolderGroup<'_>> {
    let mut alike = BTreeMap::<_, Vec<&MemoryEntry>>::new();
    for each in ledger {
        alike
            .entry((each.holder, &each.name, &each.origin, each.is_leaked))
            .or_default()
            .push(each);
    }
    let holder_group =
        |entries: Vec<_>| HolderGroup { bytes: device_bytes(entries.iter().copied()), entries };
    let mut holder_groups: Vec<_> = alike.into_values().map(holder_group).collect();
    holder_groups.sort_by_key(|holder_group| {
        (holder_group.entries[0].holder, holder_group.entries[0].number)
    });
    holder_groups
}

impl HolderGroup<'_> {
    fn glyph(&self) -> (char, Color) {
        match self.entries[0] {
            MemoryEntry { is_leaked: true, .. } => LEAKED,
            MemoryEntry { holder: Holder::User, .. } => USER,
            MemoryEntry { holder: Holder::Pool, .. } => POOL,
            MemoryEntry { number, .. } => COMMUNICATORS[*number as usize % 2],
        }
    }

    pub fn line(&self, width: usize) -> Line<'static> {
        let first = self.entries[0];
        let (glyph, colour) = self.glyph();
        let mut numbers: Vec<_> = self.entries.iter().map(|each| each.number).collect();
        numbers.sort_unstable();
        numbers.dedup();
        let name = match (first.holder, numbers.len()) {
            (Holder::Communicator, 1) => format!("group {}", first.name),
            (Holder::Communicator, several) => format!("group {} × {several}", first.name),
            _ => first.name.to_string(),
        };
        let origin = if first.origin.is_empty() {
            String::new()
        } else {
            format!("made at {}", first.origin)
        };
        let note = if first.is_leaked { alarm(format!("LEAKED, {origin}")) } else { quiet(origin) };
        let mut line = entry(&name, width.saturating_sub(2), self.bytes, note, 2);
        line.spans.insert(0, Span::raw(format!("{glyph} ")).fg(colour));
        line
    }
}

/// Sizes line up whatever the depth, of which `indent` is what lies beyond a holder's.
fn entry(name: &str, width: usize, bytes: u64, note: Text, indent: usize) -> Line<'static> {
    let names = ((width + indent) * 2 / 5).min(44).saturating_sub(indent);
    Line::from(vec![format!("{} {:>10}  ", fit(name, names), Bytes(bytes)).into(), note])
}

fn stacked_bar(device: &DeviceState, ledger: &[MemoryEntry], width: usize) -> Vec<Text> {
    let parts = holder_groups(ledger)
        .into_iter()
        .map(|holder_group| (holder_group.glyph(), holder_group.bytes));
    let mut spans = Vec::new();
    let mut bytes = 0.0;
    let mut filled = 0;
    for ((glyph, colour), part) in [(CONTEXT, device.context_bytes)].into_iter().chain(parts) {
        bytes += part as f64;
        // However small a holder is, it gets a cell.
        let share = (bytes / device.capacity_bytes.max(1) as f64 * width as f64).round() as usize;
        let end = share.max(filled + usize::from(part > 0)).min(width);
        spans.push(Span::raw(glyph.to_string().repeat(end - filled)).fg(colour));
        filled = end;
    }
    spans.push(quiet("·".repeat(width - filled)));
    spans
}

pub fn device_line(
    number: usize,
    device: &DeviceState,
    ledger: &[MemoryEntry],
    width: usize,
) -> Line<'static> {
    let used = device.context_bytes.saturating_add(device_bytes(ledger));
    let budget = device.budget_bytes.map(|budget| {
        let library = device_bytes(ledger.iter().filter(|each| each.holder != Holder::User));
        format!("; library {} of {}", Bytes(library), Bytes(budget))
    });
    let figures = format!(
        " {:>9} of {:<9}{}",
        Bytes(used),
        Bytes(device.capacity_bytes),
        budget.unwrap_or_default()
    );
    let name = fit(&format!("GPU {number} {}", device.name), (width / 4).min(30)) + " ";
    let room = width.saturating_sub(name.chars().count() + figures.chars().count());
    let bar = stacked_bar(device, ledger, room);
    Line::from([vec![Span::raw(name).bold()], bar, vec![figures.into()]].concat())
}

fn child(parent: &Key, name: impl Hash) -> Key {
    [&parent[..], &[BuildHasherDefault::<DefaultHasher>::default().hash_one(name)]].concat()
}

pub fn page(Request { frame, settings, .. }: Request) -> Page {
    let now = frame.now;
    let order = settings.order % ORDERS.len();
    let totals: Vec<_> = now.ledgers.iter().map(device_bytes).collect();
    let share = |device: &DeviceState| {
        let used =
            device.context_bytes.saturating_add(totals.get(device.ledger).copied().unwrap_or(0));
        used as f64 / device.capacity_bytes.max(1) as f64
    };
    let level =
        |device| [0.5, 0.75, 0.95].iter().filter(|&&step| share(device) >= step).count() as u8;
    let things =
        || (0..).zip(&now.devices).map(|(number, device)| (number, level(device))).collect();
    let kinds = [
        (CONTEXT, "context"),
        (USER, "user"),
        (POOL, "pools"),
        (COMMUNICATORS[0], "communicators"),
        (LEAKED, "leaked"),
    ];
    let legend = kinds.into_iter().flat_map(|((glyph, colour), name)| {
        [Span::raw(glyph.to_string()).fg(colour), quiet(format!(" {name}  "))]
    });
    let mut page = Page {
        map: (now.devices.len() >= MANY).then(|| HeatMap {
            title: "GPUs",
            levels: LEVELS,
            things: things(),
        }),
        heading: vec![legend.chain([quiet(format!("sorted by {}", ORDERS[order]))]).collect()],
        rows: Vec::new(),
    };

    let mut devices: Vec<_> = now
        .devices
        .iter()
        .enumerate()
        .filter(|each| settings.admits_number(each.0 as u64))
        .collect();
    if order == 0 {
        let root = root_device(now);
        devices.sort_by_cached_key(|&(number, device)| {
            Reverse((Some(number) == root, share(device).to_bits()))
        });
    }
    for (position, (number, device)) in devices.into_iter().enumerate() {
        let key = vec![number as u64];
        let ledger = ledger_of(now, number);
        if page.branch(settings, (key.clone(), position == 0), move |width| {
            device_line(number, device, ledger, width)
        }) {
            add_holders(&mut page, settings, &key, ledger);
        }
    }
    page
}

fn add_holders<'a>(
    page: &mut Page<'a>,
    settings: &Settings,
    device: &Key,
    ledger: &'a [MemoryEntry],
) {
    let mut holder_groups = holder_groups(ledger);
    let order = settings.order % ORDERS.len();
    let largest = holder_groups.iter().map(|holder_group| holder_group.bytes).max();
    match ORDERS[order] {
        "size" => holder_groups.sort_by_key(|holder_group| Reverse(holder_group.bytes)),
        "name" => holder_groups.sort_by_key(|holder_group| holder_group.entries[0].name.clone()),
        _ => {}
    }
    for holder_group in holder_groups {
        let first = holder_group.entries[0];
        let is_largest = Some(holder_group.bytes) == largest;
        let mut purposes = BTreeMap::<_, Vec<&MemoryEntry>>::new();
        for &each in holder_group
            .entries
            .iter()
            .filter(|each| settings.admits_text(&[&each.name, &each.purpose]))
        {
            purposes.entry((&each.purpose, each.on_host)).or_default().push(each);
        }
        let key = child(device, (first.holder, &first.name, &first.origin, first.is_leaked));
        let opens = is_largest || !settings.filter.is_empty();
        if purposes.is_empty()
            || !page.branch(settings, (key.clone(), opens), move |width| holder_group.line(width))
        {
            continue;
        }
        let sum = |entries: &[&MemoryEntry], of: fn(&MemoryEntry) -> u64| {
            entries.iter().fold(0u64, |sum, each| sum.saturating_add(of(each)))
        };
        let mut purposes: Vec<_> = purposes.into_iter().collect();
        purposes.sort_by_key(|(_, entries)| {
            Reverse(if order == 0 { sum(entries, |each| each.bytes) } else { 0 })
        });
        for ((purpose, on_host), entries) in purposes {
            let key = child(&key, (purpose, on_host));
            let bytes = sum(&entries, |each| each.bytes);
            let note = count(sum(&entries, |each| each.blocks), "block")
                + if on_host { " in host memory" } else { "" };
            if !page.branch(settings, (key.clone(), false), move |width| {
                entry(purpose, width, bytes, quiet(note.clone()), 2)
            }) {
                continue;
            }
            for (position, each) in entries.into_iter().enumerate() {
                let blocks =
                    format!("{} × {}", each.blocks, Bytes(each.bytes / each.blocks.max(1)));
                let owner = if each.holder == Holder::Communicator {
                    format!("communicator {}", each.number)
                } else {
                    String::new()
                };
                page.leaf(child(&key, position), move |width| {
                    entry(&blocks, width, each.bytes, quiet(owner.clone()), 4)
                });
            }
        }
    }
}
