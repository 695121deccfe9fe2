//! The failure: its cause, who waits for whom, who holds the memory, and what to do.

use std::cmp::Reverse;

use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ringwright_telemetry::list_ranks;
use ringwright_telemetry::snapshot::{Diagnosis, Snapshot};

use super::memory::{device_line, holder_groups};
use crate::history::{ledger_of, root_device};
use crate::page::{Page, Request};

const MAX_COLUMNS: usize = 110;
const CALLS_SHOWN: usize = 3;
const HOLDERS_SHOWN: usize = 5;

struct Writer<'a> {
    page: Page<'a>,
    width: usize,
}

impl Writer<'_> {
    fn line(&mut self, line: Line<'static>) {
        self.page.leaf(vec![self.page.rows.len() as u64], move |_| line.clone());
    }

    fn paragraph(&mut self, lead: &str, text: &str, style: Style) {
        let text = text.replace(char::is_control, "?");
        let hanging = " ".repeat(lead.chars().count());
        let options =
            textwrap::Options::new(self.width).initial_indent(lead).subsequent_indent(&hanging);
        for line in textwrap::wrap(&text, options) {
            self.line(Line::styled(line.into_owned(), style));
        }
    }

    fn section(&mut self, title: &str, lead: &str, items: &[String]) {
        if !items.is_empty() {
            self.line(Line::default());
            self.line(title.to_owned().bold().into());
            for item in items.iter() {
                self.paragraph(lead, item, Style::new());
            }
        }
    }

    fn holders(&mut self, now: &Snapshot) -> Option<()> {
        let number = root_device(now)?;
        let device = now.devices.get(number)?;
        let ledger = ledger_of(now, number);
        self.line(Line::default());
        self.line(device_line(number, device, ledger, self.width));
        let mut holder_groups = holder_groups(ledger);
        holder_groups.sort_by_key(|holder_group| Reverse(holder_group.bytes));
        for holder_group in holder_groups.iter().take(HOLDERS_SHOWN) {
            self.line(holder_group.line(self.width));
        }
        Some(())
    }
}

fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// The diagnosis in a line.
pub fn verdict(Diagnosis { headline, rank, ranks, .. }: &Diagnosis) -> String {
    let headline = capitalised(headline);
    match rank {
        None => format!("{headline}. The evidence does not say which rank is at fault."),
        Some(_) if ranks.len() > 1 => {
            format!("{headline}. {} are at the root of it.", capitalised(&list_ranks(ranks)))
        }
        Some(rank) => format!("{headline}. Rank {rank} is at the root of it."),
    }
}

pub fn page(Request { frame, width, .. }: Request) -> Page {
    let now = frame.now;
    let mut writer =
        Writer { page: Page::default(), width: width.saturating_sub(3).clamp(10, MAX_COLUMNS) };
    match &now.diagnosis {
        None => writer.paragraph("", "Nothing has failed at this point.", Style::new().green()),
        Some(diagnosis @ Diagnosis { headline, cause, chain, remedies, .. }) => {
            writer.paragraph("", &verdict(diagnosis), Style::new().red().bold());
            if let Some(place) = diagnosis.place() {
                writer.paragraph("", &(capitalised(&place) + "."), Style::new().bold());
            }
            writer.section("Cause", "  ", &[capitalised(cause) + "."]);
            writer.section("Who waits for whom", "  → ", chain);
            if headline.starts_with("out of memory") {
                writer.holders(now);
            }
            writer.section("Remedies", "  • ", remedies);
        }
    }
    let stragglers = Vec::from_iter(
        now.stragglers.iter().map(|straggler| capitalised(&straggler.to_string()) + "."),
    );
    writer.section("Stragglers", "  • ", &stragglers);
    writer.section("Warnings", "  • ", &now.warnings);
    writer.section("Last calls", "  ", &last_calls(now));
    writer.page
}

/// From dumps, with the rank at the root first.
fn last_calls(now: &Snapshot) -> Vec<String> {
    let root = now.diagnosis.as_ref().and_then(|diagnosis| diagnosis.rank);
    let mut calls: Vec<_> = now.recent.iter().collect();
    calls.sort_by_key(|(rank, _)| (Some(*rank) != root, *rank));
    let of_rank = |calls: &[&(u32, String)]| {
        let last = calls.iter().skip(calls.len().saturating_sub(CALLS_SHOWN));
        format!(
            "rank {}: {}",
            calls[0].0,
            last.map(|call| &*call.1).collect::<Vec<_>>().join(", then ")
        )
    };
    calls.chunk_by(|a, b| a.0 == b.0).map(of_rank).collect()
}
