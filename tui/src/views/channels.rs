//! Each communicator's running call, by rank and by channel, and what each waits for.

use std::cmp::Reverse;

use ratatui::style::{Color, Stylize};
use ratatui::text::{Line, Span};
use ringwright_telemetry::Rank;
use ringwright_telemetry::snapshot::{
    CallInfo, Channel, Group, HostState, Member, Snapshot, Straggler, WaitKind,
};
use ringwright_telemetry::units::Bytes;

use crate::heat_map::{HeatMap, MANY};
use crate::history::Frame;
use crate::page::{FIT_ON_A_SCREEN, Page, Request};
use crate::paint;
use crate::paint::{Text, alarm, bar, caution, count, fit, quiet};

/// From the least alarming to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    Idle,
    Running,
    Waiting,
    /// Not in the call for which others wait, or often late for it.
    Absent,
    Broken,
}

const LEVELS: &[(char, Color, &str)] = &[
    ('·', Color::DarkGray, "idle"),
    ('▪', Color::Green, "running"),
    ('w', Color::Yellow, "waiting"),
    ('!', Color::LightRed, "awaited"),
    ('X', Color::Red, "stuck or dead"),
];

/// The wait that says most.
fn wait_of(member: &Member) -> Option<(WaitKind, Rank)> {
    member.channels.iter().filter_map(|channel| channel.wait).min()
}

fn share_done(member: &Member) -> f32 {
    member.channels.iter().map(|channel| channel.share_done).sum::<f32>()
        / member.channels.len().max(1) as f32
}

fn is_at_fault(now: &Snapshot, rank: Rank) -> bool {
    now.diagnosis.as_ref().is_some_and(|diagnosis| diagnosis.ranks.binary_search(&rank).is_ok())
}

fn straggling(now: &Snapshot, rank: Rank) -> Option<&Straggler> {
    now.stragglers.iter().find(|straggler| straggler.rank == rank)
}

fn standings(now: &Snapshot, group: &Group) -> Vec<Standing> {
    let waits =
        group.members.iter().filter_map(wait_of).filter(|wait| wait.0 == WaitKind::Handshake);
    let mut awaited: Vec<_> = waits.map(|wait| wait.1).collect();
    // A wait names only one of the ranks that it is for.
    let culprits = now.diagnosis.iter().flat_map(|diagnosis| &diagnosis.ranks);
    if !awaited.is_empty() {
        awaited.extend(culprits.take(group.members.len()));
    }
    awaited.sort_unstable();
    let has_calls = |member: &Member| {
        !member.channels.is_empty()
            || member.queue.iter().any(|queue| queue.unfinished().next().is_some())
    };
    let standing = |member: &Member| match now.state_of(member.rank) {
        Some(state) if state.is_broken() => Standing::Broken,
        _ if is_at_fault(now, member.rank) && has_calls(member) => Standing::Absent,
        _ if straggling(now, member.rank).is_some() => Standing::Absent,
        _ if wait_of(member).is_some() => Standing::Waiting,
        _ if !member.channels.is_empty() => Standing::Running,
        _ if awaited.binary_search(&member.rank).is_ok() => Standing::Absent,
        _ => Standing::Idle,
    };
    group.members.iter().map(standing).collect()
}

/// Each rank's worst standing in any group, in the order of `now.ranks`.
pub fn rank_standings(now: &Snapshot) -> Vec<(Rank, Standing)> {
    let mut all: Vec<_> =
        now.ranks.iter().map(|rank_state| (rank_state.rank, Standing::Idle)).collect();
    for group in &now.groups {
        for (member, standing) in group.members.iter().zip(standings(now, group)) {
            if let Ok(position) = all.binary_search_by_key(&member.rank, |each| each.0) {
                all[position].1 = all[position].1.max(standing);
            }
        }
    }
    all
}

pub fn rank_map(standings: &[(Rank, Standing)]) -> Option<HeatMap> {
    let things = || standings.iter().map(|&(rank, standing)| (rank, standing as u8)).collect();
    (standings.len() >= MANY).then(|| HeatMap { title: "Ranks", levels: LEVELS, things: things() })
}

fn wait_text((awaited, peer): (WaitKind, Rank)) -> Text {
    caution(match awaited {
        WaitKind::Handshake => format!("waits for rank {peer} to arrive"),
        WaitKind::Scratch => "waits for staging memory".into(),
        WaitKind::Network => format!("the network holds its sends to rank {peer}"),
        _ => format!("waits for rank {peer}'s data"),
    })
}

fn call_text(CallInfo { name, bytes, algorithm, place, arguments }: &CallInfo) -> String {
    let size = if *bytes == 0 && algorithm.is_empty() {
        arguments.clone()
    } else {
        Bytes(*bytes).to_string()
    };
    let algorithm = if algorithm.is_empty() { String::new() } else { format!(" ({algorithm})") };
    let place = if place.is_empty() { String::new() } else { format!(", {place}") };
    format!("{name} {size}{algorithm}{place}")
}

fn progress_line(
    name: String,
    share: Option<f32>,
    rate: Option<f64>,
    status: Text,
    width: usize,
) -> Line<'static> {
    let columns = (width / 6).clamp(4, 40);
    let progress = share
        .map_or([" ".repeat(columns).into(), "".into()], |share| bar(share, columns, Color::Green));
    Line::from(
        [
            vec![name.into()],
            progress.into(),
            vec![format!(" {:>11}  ", paint::rate(rate)).into(), status],
        ]
        .concat(),
    )
}

/// A member as an earlier frame had it. Groups keep their places unless one is destroyed.
fn same_member<'a>(
    frame: &'a Snapshot,
    (number, group): (usize, &Group),
    place: usize,
) -> Option<&'a Member> {
    frame.groups.get(number).filter(|then| then.name == group.name)?.members.get(place)
}

fn group_line(frame: Frame, (number, group): (usize, &Group)) -> Line<'static> {
    let mut channels = group.members.iter().flat_map(|member| &member.channels);
    let call = channels.next().and_then(|channel| frame.now.calls.get(channel.call));
    let rate = frame.rate(|frame| Some(same_member(frame, (number, group), 0)?.moved_bytes));
    let mut spans = vec![
        Span::raw(group.name.to_string()).bold(),
        quiet(format!(" {}  ", count(group.ranks, "rank"))),
    ];
    if group.is_leaked {
        spans.push(alarm("LEAKED  "));
    }
    if group.through_host {
        spans.push(caution("through host memory  "));
    }
    spans.extend(group.failure.as_ref().map(|_| alarm("FAILED  ")));
    spans.push(match call {
        Some(call) => call_text(call).into(),
        None if rate > Some(0.0) && frame.now.diagnosis.is_none() => quiet("between calls"),
        None => quiet("no call is running"),
    });
    Line::from(spans)
}

fn member_status(now: &Snapshot, member: &Member, standing: Standing) -> Text {
    let call = member.channels.first().and_then(|channel| now.calls.get(channel.call));
    let unfinished = || member.queue.iter().flat_map(|queue| queue.unfinished());
    let first_unfinished = unfinished().next().and_then(|first| now.calls.get(first.call));
    if let Some(straggler) = straggling(now, member.rank) {
        return alarm(format!(
            "STRAGGLER: others wait {:.0}% of the time",
            100.0 * straggler.share
        ));
    }
    if let Some(call) = call
        .or(first_unfinished)
        .filter(|_| is_at_fault(now, member.rank) && standing != Standing::Broken)
    {
        return alarm(format!("AT FAULT, in {}", call_text(call)));
    }
    match (now.state_of(member.rank), wait_of(member), call) {
        (Some(HostState::Dead), ..) => alarm("DEAD"),
        (Some(HostState::Silent), ..) => alarm("SILENT: its process may be stopped"),
        (Some(HostState::Stuck { cause, .. }), ..) => alarm(format!("STUCK: {cause}")),
        (_, Some(wait), _) => wait_text(wait),
        (.., Some(call)) => {
            format!("{} on {}", call.name, count(member.channels.len(), "channel")).into()
        }
        _ if let Some(first) = first_unfinished => {
            format!("{} unfinished, from {}", count(unfinished().count(), "call"), first.name)
                .into()
        }
        (Some(HostState::Finished), ..) if standing == Standing::Absent => {
            alarm("AWAITED, but it has finished")
        }
        _ if standing == Standing::Absent => alarm("AWAITED: it has not made this call"),
        (Some(HostState::Initializing { group, missing_rank }), ..) => {
            caution(format!("waits for rank {missing_rank} to join `{group}`"))
        }
        (Some(HostState::Finished), ..) => quiet("finished"),
        _ => quiet("not in a call"),
    }
}

pub fn page(Request { frame, settings, .. }: Request) -> Page {
    let now = frame.now;
    let mut page = Page { map: rank_map(&rank_standings(now)), ..Page::default() };
    let is_shown = |group: &Group| {
        settings.admits_text(&[&group.name])
            && group.members.iter().any(|each| settings.admits_number(each.rank))
    };
    let mut groups: Vec<_> = now
        .groups
        .iter()
        .enumerate()
        .filter(|each| is_shown(each.1))
        .map(|each| (each, standings(now, each.1)))
        .collect();
    groups.sort_by_cached_key(|((_, group), standings)| {
        Reverse((standings.iter().max().copied(), group.failure.is_some()))
    });
    page.heading.push(
        quiet(format!("{}; those in trouble come first", count(now.groups.len(), "communicator")))
            .into(),
    );

    for (position, (numbered @ (number, group), standings)) in groups.into_iter().enumerate() {
        let opens = position == 0 || settings.wanted_number().is_some();
        if !page
            .branch(settings, (vec![number as u64], opens), move |_| group_line(frame, numbered))
        {
            continue;
        }
        if let Some(failure) = &group.failure {
            page.leaf(vec![number as u64, u64::MAX], move |_| alarm(failure).into());
        }
        let mut members: Vec<_> = group
            .members
            .iter()
            .zip(standings)
            .enumerate()
            .filter(|each| settings.admits_number(each.1.0.rank))
            .collect();
        // Of many, the outliers: those in trouble, and then those furthest behind.
        if members.len() > FIT_ON_A_SCREEN {
            members.sort_by_cached_key(|&(_, (member, standing))| {
                (Reverse(standing), share_done(member).to_bits())
            });
        }
        for (place, (member, standing)) in members {
            let key = vec![number as u64, member.rank.into()];
            let line = move |width| {
                let rate =
                    frame.rate(|frame| Some(same_member(frame, numbered, place)?.moved_bytes));
                let is_stopped = standing >= Standing::Absent
                    || standing == Standing::Waiting && now.diagnosis.is_some();
                let rate = if !is_stopped { rate } else { None };
                let share = (!member.channels.is_empty()).then(|| share_done(member));
                progress_line(
                    fit(&format!("rank {}", member.rank), 13),
                    share,
                    rate,
                    member_status(now, member, standing),
                    width,
                )
            };
            if member.channels.is_empty() {
                page.leaf(key, line);
            } else if page.branch(settings, (key.clone(), false), line) {
                for (row, &Channel { number, share_done, wait, .. }) in
                    member.channels.iter().enumerate()
                {
                    page.leaf([&key[..], &[row as u64]].concat(), move |width| {
                        let rate = frame.rate(|frame| {
                            Some(
                                same_member(frame, numbered, place)?
                                    .channels
                                    .iter()
                                    .find(|each| each.number == number)?
                                    .moved_bytes,
                            )
                        });
                        progress_line(
                            fit(&format!("channel {number}"), 11),
                            Some(share_done),
                            rate,
                            wait.map_or("moving".into(), wait_text),
                            width + 2,
                        )
                    });
                }
            }
        }
    }
    page
}
