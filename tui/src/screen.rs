//! Lays a view's page out between the header and the footer.

use ratatui::buffer::Buffer;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Clear, Padding, Paragraph, Widget};

use crate::app::{Source, Target};
use crate::input::HELP;
use crate::page::{Request, Row, Settings};
use crate::paint::{alarm, caution, quiet};
use crate::views::{View, growth, verdict};
use crate::{App, paint};

const SUMMARY_WIDTH: u16 = 100;
const SUMMARY_ROWS: usize = 40;

fn row_line(row: &Row, width: usize) -> Line<'static> {
    let marker = row.is_open.map_or(' ', |is_open| if is_open { '▾' } else { '▸' });
    let lead = format!("{}{marker} ", "  ".repeat(row.key.len() - 1));
    let mut line = (row.draw)(width.saturating_sub(lead.chars().count()));
    line.spans.insert(0, lead.into());
    line
}

/// Nothing that a name holds may reach the terminal as a command, or reorder the text round it.
fn defuse(buffer: &mut Buffer) {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    for cell in buffer.content.iter_mut().filter(|cell| cell.symbol().contains(is_unsafe)) {
        cell.set_char('?');
    }
}

impl App {
    pub fn draw(&mut self, buffer: &mut Buffer, has_colour: bool) {
        let banner = self.banner();
        let lines = [
            Constraint::Length(1),
            Constraint::Length(1),
            Constraint::Length(banner.is_some().into()),
            Constraint::Fill(1),
            Constraint::Length(1),
        ];
        let [header, tabs, answer, body, footer] = Layout::vertical(lines).areas(buffer.area);
        self.targets.clear();
        self.draw_header(header, buffer);
        self.draw_tabs(tabs, buffer);
        banner.unwrap_or_default().render(answer, buffer);
        self.draw_body(body, buffer);
        self.footer().render(footer, buffer);
        if self.shows_help {
            let keys = HELP
                .map(|(keys, effect)| Line::from(vec![format!("{keys:21}").bold(), effect.into()]));
            let area =
                body.centered(Constraint::Length(74), Constraint::Length(HELP.len() as u16 + 2));
            Clear.render(area, buffer);
            Paragraph::new(keys.to_vec())
                .block(Block::bordered().title(" Keys ").padding(Padding::horizontal(1)))
                .render(area, buffer);
        }
        defuse(buffer);
        if !has_colour {
            buffer.set_style(buffer.area, Style::new().fg(Color::Reset).bg(Color::Reset));
        }
    }

    /// The answer in a line, for the views that do not give it themselves.
    fn banner(&self) -> Option<Line<'static>> {
        let now = self
            .history
            .frames
            .get(self.position as usize)
            .filter(|_| self.view != View::Diagnosis)?;
        let straggler = || Some(caution(format!("Straggler: {}.", now.stragglers.first()?)));
        now.diagnosis
            .as_ref()
            .map(|diagnosis| alarm(verdict(diagnosis)))
            .or_else(straggler)
            .map(Line::from)
    }

    fn draw_header(&mut self, area: Rect, buffer: &mut Buffer) {
        let Some(now) = self.history.frames.get(self.position as usize) else {
            return quiet("Waiting for the first snapshot…").render(area, buffer);
        };
        let state = match (self.source, self.is_playing) {
            (Source::Live, true) => "live".into(),
            (Source::Ended, _) if self.position >= self.last_position() => "ended".into(),
            (_, true) => format!("playing {}×", 2f64.powi(self.speed)),
            (_, false) => "paused".into(),
        };
        let clock = format!(" {:>9} {state:<10}", paint::time(now.time_us));
        let columns = [
            Constraint::Fill(1),
            Constraint::Length(area.width / 5),
            Constraint::Length(clock.chars().count() as u16),
        ];
        let [title, bar, time] = Layout::horizontal(columns).areas(area);
        let about = format!("  {}, {}", now.library, paint::count(now.ranks.len(), "rank"));
        let room = usize::from(title.width).saturating_sub(about.chars().count() + 1);
        Line::from(vec![paint::fit(&now.title, room).trim_end().to_owned().bold(), quiet(about)])
            .render(title, buffer);
        let before = (self.position / self.last_position().max(1.0)
            * f64::from(bar.width.saturating_sub(1))) as usize;
        Line::from(vec![("━".repeat(before) + "●").cyan(), quiet("─".repeat(bar.width.into()))])
            .render(bar, buffer);
        Line::raw(clock).render(time, buffer);
        self.targets.push((bar, Target::SeekBar));
    }

    fn draw_tabs(&mut self, mut area: Rect, buffer: &mut Buffer) {
        let has_failed = self.failure().is_some();
        for (number, view) in (1..).zip(View::ALL) {
            let tab = match view {
                View::Diagnosis if has_failed => alarm(format!(" {number} {} ! ", view.name())),
                _ => Span::raw(format!(" {number} {} ", view.name())),
            };
            let own;
            [own, area] =
                Layout::horizontal([Constraint::Length(tab.width() as u16), Constraint::Fill(1)])
                    .areas(area);
            if view == self.view { tab.reversed().bold() } else { tab }.render(own, buffer);
            self.targets.push((own, Target::Tab(view)));
        }
        if let Some(pass) =
            self.history.frames.get(self.position as usize).and_then(|now| now.iteration)
        {
            Line::from(quiet(format!("iteration {pass} "))).right_aligned().render(area, buffer);
        }
    }

    fn footer(&self) -> Line<'static> {
        let filter = &self.settings[self.view as usize].filter;
        match self.view {
            _ if self.is_typing => Line::from(vec![
                format!("/{filter}█").into(),
                quiet("  Enter keeps it, Esc clears it"),
            ]),
            _ if !filter.is_empty() => {
                Line::from(vec![format!("filter: {filter}").yellow(), quiet("  Esc clears it")])
            }
            view => {
                let own =
                    ["Enter open  s sort", "Enter open", "Enter open", "i o zoom", "f failure"]
                        [view as usize];
                quiet(format!("? help  q quit  1-5 view  ←→ step  Space play  / filter  {own}"))
                    .into()
            }
        }
    }

    fn draw_body(&mut self, area: Rect, buffer: &mut Buffer) {
        let Some(frame) = self.history.frame(self.position as usize) else { return };
        let settings = &self.settings[self.view as usize];
        let page = self.view.page(Request { frame, settings, width: area.width.into() });
        let chart_lines =
            if self.view == View::Memory && area.height >= 12 { area.height * 2 / 7 } else { 0 };
        let lines =
            [page.map.as_ref().map_or(0, |map| map.height(area)), page.heading.len() as u16];
        let [map, heading, list, chart] = Layout::vertical([
            Constraint::Length(lines[0]),
            Constraint::Length(lines[1]),
            Constraint::Fill(1),
            Constraint::Length(chart_lines),
        ])
        .areas(area);
        for (cell, number) in page.map.iter().flat_map(|each| each.draw(map, buffer)) {
            self.targets.push((Rect::new(cell.x, cell.y, 1, 1), Target::Number(number)));
        }
        Paragraph::new(page.heading.clone()).render(heading, buffer);

        let height = usize::from(list.height);
        let is_prose = self.view == View::Diagnosis;
        let last = page.rows.len().saturating_sub(if is_prose { height } else { 1 });
        let selected = settings.selected.min(last);
        let first = if is_prose {
            selected
        } else {
            settings.first_shown.min(selected).max((selected + 1).saturating_sub(height))
        };
        for ((number, row), line) in page.rows.iter().enumerate().skip(first).zip(list.rows()) {
            row_line(row, list.width.into()).render(line, buffer);
            if number == selected && !is_prose {
                buffer.set_style(
                    Rect { width: line.width.min(2 * row.key.len() as u16), ..line },
                    Style::new().reversed(),
                );
            }
            self.targets.push((line, Target::Row(number)));
        }
        if let Some(line) = list
            .rows()
            .next_back()
            .filter(|_| first + height < page.rows.len() && selected + 1 < first + height)
        {
            Clear.render(line, buffer);
            quiet(format!("  ↓ {} more", page.rows.len() - first - height + 1))
                .render(line, buffer);
        }
        self.selected = page.rows.get(selected).map(|row| (row.key.clone(), row.is_open));
        if let Some((key, _)) = self.selected.as_ref()
            && chart_lines > 0
        {
            growth::draw(frame, key[0] as usize, chart, buffer);
        }
        drop(page);
        let settings = &mut self.settings[self.view as usize];
        settings.selected = selected;
        settings.first_shown = first;
    }

    /// The last frame as plain text, for where there is no terminal.
    pub fn summary(&self) -> String {
        let Some(frame) = self.history.frame(self.last_position() as usize) else {
            return String::new();
        };
        let now = frame.now;
        let settings = &Settings::default();
        let title = format!(
            "{}: {}, {}, at {}",
            now.title,
            now.library,
            paint::count(now.ranks.len(), "rank"),
            paint::time(now.time_us)
        );
        let mut lines = vec![Line::raw(title)];
        // The answer comes first, and a view without rows is left out.
        for view in [View::Diagnosis, View::Memory, View::Channels] {
            let page = view.page(Request { frame, settings, width: SUMMARY_WIDTH.into() });
            if page.rows.is_empty() {
                continue;
            }
            let shown =
                if view == View::Diagnosis { page.rows.len().min(1000) } else { SUMMARY_ROWS };
            lines.extend([Line::default(), Line::raw(view.name())]);
            lines.extend(
                page.rows.iter().take(shown).map(|row| row_line(row, SUMMARY_WIDTH.into())),
            );
            if page.rows.len() > shown {
                lines.push(format!("  and {} more", page.rows.len() - shown).into());
            }
        }
        let mut buffer = Buffer::empty(Rect::new(0, 0, SUMMARY_WIDTH, lines.len() as u16));
        Paragraph::new(lines).render(buffer.area, &mut buffer);
        defuse(&mut buffer);
        text_of(&buffer)
    }
}

/// A drawn screen without its styles.
pub fn text_of(buffer: &Buffer) -> String {
    let line = |cells: &[ratatui::buffer::Cell]| {
        cells.iter().map(|cell| cell.symbol()).collect::<String>().trim_end().to_owned() + "\n"
    };
    buffer.content.chunks(usize::from(buffer.area.width).max(1)).map(line).collect()
}
