//! Each node's links, by load, with those marked that are slow, down or fallen back from.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ringwright_telemetry::snapshot::{Condition, LinkState};

use crate::heat_map::{HeatMap, MANY};
use crate::page::{Page, Request};
use crate::paint;
use crate::paint::{Text, alarm, bar, caution, count, fit, heat, quiet};

const LEVELS: &[(char, Color, &str)] = &[
    ('░', Color::Green, "under 50%"),
    ('▒', Color::Yellow, "90%"),
    ('█', Color::LightRed, "full"),
    ('!', Color::Red, "slow, down or fallen back"),
];

fn mark(condition: Condition) -> Text {
    match condition {
        Condition::Healthy => "".into(),
        Condition::Slow => alarm("SLOW"),
        Condition::FallenBack => caution("FALLEN BACK to host memory"),
        Condition::Failed => alarm("FAILED"),
    }
}

/// Both ends, where the name has two.
fn ends(name: &str) -> (&str, &str, &str) {
    let into_network = name.strip_suffix(" out").map(|port| (port, "network"));
    let from_network = name.strip_suffix(" in").map(|port| ("network", port));
    match name
        .split_once(" to ")
        .or(into_network.or(from_network).filter(|_| name.starts_with("nic")))
    {
        Some((from, to)) => (from, "▶", to),
        None => (name, " ", ""),
    }
}

fn link_line(link: &LinkState, width: usize) -> Line<'static> {
    if link.rate_gbs == 0.0 {
        return Line::from(vec![format!("{}  ", link.name).into(), mark(link.condition)]);
    }
    let (from, arrow, to) = ends(&link.name);
    let colour = heat(link.load);
    let mut spans = vec![fit(from, 15).into()];
    spans.extend(bar(link.load, (width / 5).clamp(4, 50), colour));
    let figures = format!(" {:>4.0}% of {:>6.1} GB/s  ", link.load * 100.0, link.rate_gbs);
    spans.extend([
        Span::raw(arrow.to_owned()).fg(colour),
        format!(" {}", fit(to, 10)).into(),
        figures.into(),
        mark(link.condition),
    ]);
    Line::from(spans)
}

/// A real job's links are not known, only what each GPU moves.
fn add_devices<'a>(page: &mut Page<'a>, Request { frame, settings, .. }: Request<'a>) {
    for (number, device) in
        (0u32..).zip(&frame.now.devices).filter(|each| settings.admits_number(each.0))
    {
        page.leaf(vec![u64::MAX - 1 - u64::from(number)], move |_| {
            let is_here = |rank| {
                frame
                    .now
                    .ranks
                    .iter()
                    .any(|rank_state| (rank_state.rank, rank_state.device) == (rank, number))
            };
            let rate = frame.rate(|frame| {
                let members = frame
                    .groups
                    .iter()
                    .flat_map(|group| &group.members)
                    .filter(|member| is_here(member.rank));
                Some(members.fold(0, |sum: u64, member| sum.wrapping_add(member.moved_bytes)))
            });
            let ranks =
                frame.now.ranks.iter().filter(|rank_state| rank_state.device == number).count();
            format!(
                "GPU {number} {}: {}, collectives at {}",
                device.name,
                count(ranks, "rank"),
                paint::rate(rate)
            )
            .into()
        });
    }
}

pub fn page(request @ Request { frame, settings, .. }: Request) -> Page {
    let mut nodes = BTreeMap::<Option<u32>, Vec<&LinkState>>::new();
    for link in frame.now.links.iter().filter(|link| settings.admits_text(&[&link.name])) {
        nodes.entry(link.node).or_default().push(link);
    }
    let alarm_of = |link: &LinkState| (link.condition, (link.load * 20.0) as u8);
    let worst =
        |links: &[&LinkState]| links.iter().map(|link| alarm_of(link)).max().unwrap_or_default();
    let level = |links| match worst(links) {
        (Condition::Healthy, load) => u8::from(load >= 10) + u8::from(load >= 18),
        _ => 3,
    };
    let things =
        || nodes.iter().filter_map(|(node, links)| Some(((*node)?, level(links)))).collect();
    let heading = match (frame.now.is_simulated, nodes.is_empty()) {
        (false, _) => "A real job's links are not measured, only its GPUs' traffic",
        (true, true) => "No link has carried anything",
        (true, false) => "Links that have carried traffic, and their load; the worst come first",
    };
    let map =
        (nodes.len() >= MANY).then(|| HeatMap { title: "Nodes", levels: LEVELS, things: things() });
    let mut page = Page { map, heading: vec![quiet(heading).into()], rows: Vec::new() };

    let mut nodes: Vec<_> = nodes
        .into_iter()
        .filter(|(node, _)| settings.admits_number(node.unwrap_or(u32::MAX)))
        .collect();
    nodes.sort_by_cached_key(|(_, links)| Reverse(worst(links)));
    for (position, (node, mut links)) in nodes.into_iter().enumerate() {
        links.sort_by_key(|link| Reverse(alarm_of(link)));
        let key = node.map_or(u64::MAX, u64::from);
        let first = links[0];
        let summary = format!(
            "  {}; {} is {:.0}% busy  ",
            count(links.len(), "link"),
            first.name,
            first.load * 100.0
        );
        let summary = if first.rate_gbs == 0.0 { "  ".into() } else { summary };
        let name = node.map_or("cluster".into(), |node| format!("node {node}"));
        if page.branch(settings, (vec![key], position == 0), move |_| {
            Line::from(vec![name.clone().bold(), quiet(&summary), mark(first.condition)])
        }) {
            for (row, link) in (0..).zip(links) {
                page.leaf(vec![key, row], move |width| link_line(link, width))
            }
        }
    }
    if !frame.now.is_simulated {
        add_devices(&mut page, request);
    }
    page
}
