//! What each rank has been doing, up to the frame that is shown.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ringwright_telemetry::snapshot::HostState;
use ringwright_telemetry::{Rank, snapshot};

use super::channels::{rank_map, rank_standings};
use crate::history::Frame;
use crate::page::{FIT_ON_A_SCREEN, Page, Request};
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
    let is_broken = now.state_of(rank).is_some_and(HostState::is_broken);
    let present = if is_broken { Some(BROKEN) } else { running.map(|name| KINDS[kind(name)].1) };
    let glyph = |(position, cell): (usize, &Option<usize>)| {
        let unfinished = if position >= last_end.min(columns - 1) { present } else { None };
        let (glyph, colour) =
            unfinished.or(cell.map(|kind| KINDS[kind].1)).unwrap_or((' ', Color::Reset));
        Span::raw(glyph.to_string()).fg(colour)
    };
    cells.iter().enumerate().map(glyph).collect()
}

/// On as many lines as it takes.
fn legend(kinds: BTreeSet<usize>, width: usize) -> Vec<Line<'static>> {
    let mut lines = Vec::<Line>::new();
    for (name, (glyph, colour)) in
        kinds.into_iter().map(|kind| KINDS[kind]).chain([("stuck or dead", BROKEN)])
    {
        let entry = [Span::raw(glyph.to_string()).fg(colour), quiet(format!(" {name}  "))];
        match lines.last_mut().filter(|line| line.width() + 2 + name.len() <= width) {
            Some(line) => line.spans.extend(entry),
            None => lines.push(Line::from_iter(entry)),
        }
    }
    lines
}

pub fn page(Request { frame, settings, width }: Request) -> Page {
    let now = frame.now;
    let mut ranks = rank_standings(frame.now);
    let map = rank_map(&ranks);
    ranks.retain(|each| settings.admits_number(each.0));
    if ranks.len() > FIT_ON_A_SCREEN {
        ranks.sort_by_key(|each| Reverse(each.1));
    }
    let latest: Vec<_> = ranks
        .first()
        .into_iter()
        .flat_map(|first| spans_of(frame, first.0).take(SPANS_SHOWN))
        .collect();
    let usual = now.time_us - latest.last().map_or(0.0, |span| span.start_us);
    let visible_us = (usual * 2f64.powi(-settings.zoom)).min(now.time_us).max(1e-3);

    let start = now.time_us - visible_us;
    let visible = frame.all().rev().take_while(|frame| frame.time_us >= start);
    let spans = visible.flat_map(|frame| &frame.spans).filter(|span| span.end_us >= start);
    let names = now.calls.iter().map(|call| &*call.name).chain(spans.map(|span| &*span.name));
    let kinds =
        BTreeSet::from_iter(BTreeSet::from_iter(names.chain(["waiting"])).into_iter().map(kind));
    let mut heading = legend(kinds, width);
    let from = format!("├ {} ", paint::time(start));
    let to = format!(" {} ┤", paint::time(now.time_us));
    let middle = width.saturating_sub(NAMES + 2 + from.chars().count() + to.chars().count());
    let axis = format!(
        "{}{from}{:─^middle$}{to}",
        " ".repeat(NAMES + 2),
        format!(" {} ", paint::time(now.time_us - visible_us / 2.0))
    );
    heading.push(quiet(axis).into());
    let mut page = Page { map, heading, rows: Vec::new() };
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
