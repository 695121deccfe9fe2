//! What each rank has been doing, up to the frame that is shown.

use std::cmp::Reverse;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ringwright_telemetry::snapshot::HostState;
use ringwright_telemetry::{Rank, snapshot};

use super::channels::{rank_map, rank_standings};
use crate::heat_map::MANY;
use crate::history::Frame;
use crate::page::{Page, Request};
use crate::paint;
use crate::paint::{fit, quiet};

const NAMES: usize = 12;
/// Unless zoomed, the view holds about this many of a rank's latest spans.
const SPANS_SHOWN: usize = 24;

type Glyph = (char, Color);

/// A later kind is drawn over an earlier one.
const KINDS: [(&str, Glyph); 15] = [
    ("compute", ('░', Color::Blue)),
    ("collectives", ('c', Color::Green)),
    ("all_reduce", ('R', Color::Green)),
    ("reduce_scatter", ('S', Color::Cyan)),
    ("all_gather", ('G', Color::Magenta)),
    ("all_to_all", ('A', Color::LightMagenta)),
    ("broadcast", ('B', Color::LightCyan)),
    ("reduce", ('r', Color::Green)),
    ("gather", ('g', Color::Magenta)),
    ("scatter", ('s', Color::Cyan)),
    ("sendrecv", ('=', Color::LightBlue)),
    ("send", ('>', Color::LightBlue)),
    ("recv", ('<', Color::LightBlue)),
    ("barrier", ('|', Color::Gray)),
    ("waiting", ('w', Color::Yellow)),
];
const BROKEN: Glyph = ('X', Color::Red);

fn kind(name: &str) -> usize {
    KINDS.iter().position(|kind| kind.0 == name).unwrap_or(1)
}

/// Latest first.
fn spans_of<'a>(frame: Frame<'a>, rank: Rank) -> impl Iterator<Item = &'a snapshot::Span> {
    frame
        .all()
        .rev()
        .flat_map(|frame| frame.spans.iter().rev())
        .filter(move |span| span.rank == rank)
}

fn row_of(frame: Frame, rank: Rank, visible_us: f64, columns: usize) -> Vec<Span<'static>> {
    let now = frame.now;
    let start = frame.now.time_us - visible_us;
    let column =
        |time: f64| (((time - start) / visible_us * columns as f64).max(0.0) as usize).min(columns);
    let mut cells = vec![None; columns];
    let mut last_end = 0;
    for span in spans_of(frame, rank).take_while(|span| span.end_us >= start) {
        let first = column(span.start_us).min(columns.saturating_sub(1));
        let end = column(span.end_us).max(first + 1).min(columns);
        for cell in cells[first..end].iter_mut() {
            *cell = Some(kind(&span.name)).max(*cell);
        }
        last_end = last_end.max(end);
    }
    // What has not ended has no span yet.
    let members = now.groups.iter().filter_map(|group| {
        group.members.get(group.members.binary_search_by_key(&rank, |each| each.rank).ok()?)
    });
    let channel =
        members.flat_map(|member| &member.channels).max_by_key(|channel| channel.wait.is_some());
    let running = channel.and_then(|channel| {
        if channel.wait.is_some() {
            Some("waiting")
        } else {
            Some(&*now.calls.get(channel.call)?.name)
        }
    });
    let is_broken = matches!(now.state_of(rank), Some(HostState::Dead | HostState::Stuck { .. }));
    let present = if is_broken { Some(BROKEN) } else { running.map(|name| KINDS[kind(name)].1) };
    let glyph = |(position, cell): (usize, &Option<usize>)| {
        let unfinished = if position >= last_end.min(columns - 1) { present } else { None };
        let (glyph, colour) =
            unfinished.or(cell.map(|kind| KINDS[kind].1)).unwrap_or((' ', Color::Reset));
        Span::raw(glyph.to_string()).fg(colour)
    };
    cells.iter().enumerate().map(glyph).collect()
}

pub fn page(Request { frame, settings, width }: Request) -> Page {
    let now = frame.now;
    let mut ranks = rank_standings(frame.now);
    let map = rank_map(&ranks);
    ranks.retain(|each| settings.admits_number(each.0));
    if ranks.len() >= MANY {
        ranks.sort_by_key(|each| Reverse(each.1));
    }
    let latest: Vec<_> = ranks
        .first()
        .into_iter()
        .flat_map(|first| spans_of(frame, first.0).take(SPANS_SHOWN))
        .collect();
    let usual = now.time_us - latest.last().map_or(0.0, |span| span.start_us);
    let visible_us = (usual * 2f64.powi(-settings.zoom)).min(now.time_us).max(1e-3);

    let names =
        now.calls.iter().map(|call| &*call.name).chain(latest.iter().map(|span| &*span.name));
    let mut kinds: Vec<_> = names.chain(["waiting"]).map(kind).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let entries = kinds.into_iter().map(|kind| KINDS[kind]).chain([("stuck or dead", BROKEN)]);
    let legend = entries.flat_map(|(name, (glyph, colour))| {
        [Span::raw(glyph.to_string()).fg(colour), quiet(format!(" {name}  "))]
    });
    let from = format!("├ {} ", paint::time(now.time_us - visible_us));
    let to = format!(" {} ┤", paint::time(now.time_us));
    let middle = width.saturating_sub(NAMES + 2 + from.chars().count() + to.chars().count());
    let axis = format!(
        "{}{from}{:─^middle$}{to}",
        " ".repeat(NAMES + 2),
        format!(" {} ", paint::time(visible_us))
    );
    let mut page =
        Page { map, heading: vec![legend.collect(), quiet(axis).into()], rows: Vec::new() };
    for (rank, _) in ranks {
        page.leaf(vec![rank.into()], move |width| {
            let name = fit(&format!("rank {rank}"), NAMES);
            Line::from(
                [vec![name.into()], row_of(frame, rank, visible_us, width.saturating_sub(NAMES))]
                    .concat(),
            )
        });
    }
    page
}
